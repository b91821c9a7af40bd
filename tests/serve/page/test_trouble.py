"""A server that refuses, hangs, goes away or wants a key."""

import socket
from urllib.parse import urlsplit

from echo_server import BYTES, echoing_diffusion, serve, serve_engines
from page_actions import SLOW, hold_the_clock, open_page, send, set_fields
from playwright.sync_api import expect

from nanochat.engine import Engine


def test_a_message_that_is_too_long_stays_in_the_box(page):
    too_long = "d" * 600
    send(page, too_long)
    expect(page.locator("#notice")).to_contain_text("Shorten it")
    expect(page.locator("#message")).to_have_value(too_long)
    expect(page.locator("#chat-list a")).to_have_count(0)

    set_fields(page, steps=1)
    for letter in "abc":
        send(page, letter * 90)
    expect(page.locator(".note").last).to_contain_text("oldest 2 messages")
    send(page, too_long)
    expect(page.locator("#notice")).to_contain_text("Shorten it")
    page.reload()
    expect(page.locator("#message")).to_have_value(too_long)
    expect(page.locator(".turn")).to_have_count(3)

    # A refused Regenerate leaves the reply as it was.
    set_fields(page, length=480)
    page.locator(".regenerate").last.click()
    expect(page.locator(".note").last).to_contain_text("Shorten it or the reply")
    expect(page.locator(".text").last).to_have_text("c" * 90)
    expect(page.locator(".reply .versions").last).to_be_hidden()


def test_a_server_that_goes_away_and_comes_back_with_another_model(profile):
    first, second = (Engine(name, echoing_diffusion(), BYTES, is_chat=True) for name in ("first", "second"))
    with serve_engines([first]) as address:
        page = open_page(profile, address)
        send(page, SLOW, wait=False)
        page.wait_for_selector(".text .written")
    notes = page.locator(".note")
    expect(page.locator("#offline")).to_be_visible()
    send(page, "two")
    send(page, "three")
    expect(notes).to_have_text(["The server broke off.", "The server did not answer.", "The server did not answer."])
    assert page.locator(".text .written").count() > 0
    page.locator(".remove:visible").click()

    with serve_engines([second, first], port=urlsplit(address).port):
        expect(page.locator("#offline")).to_be_hidden()
        expect(page.locator("#model option")).to_have_text(["second", "first"])
        expect(page.locator("#model")).to_have_value("first")
        page.get_by_role("button", name="Retry").last.click()
        expect(page.locator(".text").last).to_have_text("two")
        expect(notes.last).not_to_contain_text("server")
        expect(page.locator(".reply .versions").last).to_be_hidden()


def test_a_server_that_hangs_shows_a_sign_of_waiting(profile):
    with serve() as server:
        page = open_page(profile, server.address)
    with socket.create_server(("127.0.0.1", urlsplit(server.address).port)):  # it listens, and never answers
        hold_the_clock(page)
        send(page, "hello", wait=False)
        page.clock.run_for(3500)
        expect(page.locator(".stats")).to_have_text(["Waiting for the server (3 s)…"] * 2)
        page.keyboard.press("Escape")
        expect(page.locator(".note")).to_have_text(["Stopped."] * 2)


def test_the_page_asks_for_the_key_until_it_is_right(profile):
    with serve(api_key="sécret€") as server:
        page = profile.new_page()
        page.goto(server.address)
        expect(page.locator("#key")).to_be_focused()
        expect(page.locator("#wrong-key")).to_be_hidden()
        page.keyboard.type("wrong\n")
        expect(page.locator("#wrong-key")).to_be_visible()
        page.keyboard.type("sécret€\n")
        expect(page.locator("#message")).to_be_focused()
        page.reload()
        page.click("#examples button")
        expect(page.locator(".text")).to_have_text(["<i>An example</i>"] * 2)

        # Two requests that are turned away together share one dialog, and both go on.
        expect(page.locator("#send")).to_be_visible()
        page.evaluate("sessionStorage.clear()")
        send(page, "again", wait=False)
        page.fill("#key", "sécret€")
        page.keyboard.press("Enter")
        expect(page.locator(".turn").last.locator(".text")).to_have_text(["again"] * 2)
        assert "cret" not in page.evaluate("JSON.stringify(localStorage)")
