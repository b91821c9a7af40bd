"""An old chat goes on with its own models."""

from urllib.parse import urlsplit

from echo_server import BYTES, echoing_diffusion, serve_engines
from page_actions import open_page, send
from playwright.sync_api import expect

from nanochat.engine import Engine


def open_chat(page, title, model, versus):
    page.locator("#chat-list a", has_text=title).click()
    expect(page.locator(".question").first).to_have_text(title)
    assert [page.input_value("#model"), page.input_value("#versus")] == [model, versus]


def test_opening_a_chat_chooses_its_models_or_says_that_they_are_gone(profile):
    a, b, c = (Engine(name, echoing_diffusion(), BYTES, is_chat=True) for name in "abc")
    with serve_engines([a, b, c]) as address:
        page = open_page(profile, address)
        for title, model, versus in [("race", "c", "b"), ("alone", "c", ""), ("last", "a", "")]:
            page.click("#new-chat")
            page.select_option("#model", model)
            page.select_option("#versus", versus)
            send(page, title)
        open_chat(page, "race", "c", "b")
        open_chat(page, "alone", "c", "")
        line = page.locator("#missing-models")
        expect(line).to_be_hidden()

    with serve_engines([a, b], port=urlsplit(address).port):
        page.reload()
        gone = "This chat was with c, which the server does not have now."
        expect(line).to_have_text(f"{gone} Your next message goes to a.")
        open_chat(page, "race", "b", "")
        expect(line).to_have_text(f"{gone} Your next message goes to b.")
        send(page, "more")
        expect(page.locator(".reply h2").last).to_contain_text("b ·")
        expect(line).to_be_hidden()
