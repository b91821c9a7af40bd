"""The settings, the welcome, and the page on a phone."""

from echo_server import BYTES, echoing_diffusion, serve_engines
from helpers import random_model
from page_actions import LONG, open_page, open_settings, send, sent_body, set_fields
from playwright.sync_api import expect
from sentence_models import WORDS

from nanochat.engine import Engine

SCROLLS_SIDEWAYS = """() => [...document.querySelectorAll("html, header, aside, #scroller, #infill, dialog")]
  .filter((element) => element.scrollWidth > element.clientWidth).map((element) => element.id || element.tagName)"""


def test_only_controls_that_the_model_has_are_shown_and_sent(page):
    page.click("#toggle-settings")
    expect(page.locator("#steps")).to_be_hidden()
    assert page.locator("#expert label:not(:has(small))").count() == 0
    set_fields(page, length=5)
    page.check("#refine")
    send(page, LONG)
    expect(page.locator(".text")).to_have_text("#####")
    page.select_option("#model", "ar")
    for control in ("#order", "#steps", "#block", "#refine", "#length"):
        expect(page.locator(control)).to_be_hidden()
    send(page, "/temperature 0.3")
    for command in ("/topk 999", "/topk many"):
        send(page, command)
        expect(page.locator("#notice")).to_have_text("Top-k must be a whole number from 0 to 200.")
    body = sent_body(page, "plain")
    assert body.keys() == {"model", "messages", "temperature"} and body["temperature"] == 0.3
    expect(page.locator(".text").last).to_have_text("plain")
    expect(page.locator(".rewrite").last).to_be_hidden()


def test_a_bad_setting_is_caught_at_its_field(page):
    problems = {
        "temperature": (3, "Temperature must be a number from 0 to 2."),
        "max_tokens": (1.5, "Most tokens must be a whole number from 1 to 4,096."),
        "length": (600, "Exact length must be a whole number from 1 to 504, to fit the model's context of 512."),
        "block": (0, "Block size must be a whole number from 1 to 504."),
        "steps": (129, "Steps a block must be a whole number from 1 to 128, for a block of 16."),
    }
    for name, (value, problem) in problems.items():
        set_fields(page, **{name: value})
        expect(page.locator("#settings .error")).to_have_text([problem])
        page.fill(f"#{name}", "")

    set_fields(page, steps=129)
    page.click("#expert summary")
    page.click("#toggle-settings")
    send(page, "hi")
    expect(page.locator("#steps")).to_be_focused()
    expect(page.locator("#message")).to_have_value("hi")
    expect(page.locator(".turn")).to_have_count(0)

    set_fields(page, steps=128, length=504)  # what the fields allow, the server takes
    send(page, "hi", wait=False)
    page.wait_for_selector(".text .written")


def test_each_block_model_is_offered_its_own_modes(profile):
    engines = [
        Engine(name, random_model("block", WORDS.vocab_size, seq_len=64, draft_head=name == "head"), WORDS, False)
        for name in ("head", "plain")
    ]
    with serve_engines(engines) as address:
        page = open_page(profile, address)
        expect(page.locator("#welcome-text")).to_contain_text("A base model continues your text.")
        set_fields(page, max_tokens=16, seed=1)
        offered = page.locator("#mode option:not([hidden])")
        expect(offered).to_have_text(["default (auto)", "auto", "causal", "diffusion", "speculative", "parallel"])
        page.select_option("#mode", "parallel")
        expect(page.locator("#mode-help")).to_contain_text("a whole block a pass")
        send(page, "Mia")  # side by side, where the second model keeps its default
        expect(page.locator(".stats")).to_contain_text(["tokens in", "tokens in"])

        page.select_option("#versus", "")
        page.select_option("#model", "plain")
        expect(offered).to_have_text(["default (causal)", "causal", "diffusion", "speculative"])
        expect(page.locator("#mode")).to_have_value("")


def test_the_welcome_says_what_the_model_knows_and_suggestions_go_on(profile):
    examples = ["a", "b", "c", "d", "e"]
    engines = [
        Engine("told", echoing_diffusion(), BYTES, is_chat=True, examples=examples, description="It knows <b>Mia</b>."),
        Engine("untold", echoing_diffusion(), BYTES, is_chat=True),
    ]
    with serve_engines(engines) as address:
        page = open_page(profile, address)
        expect(page.locator("#welcome-text")).to_contain_text("told: It knows <b>Mia</b>. untold: A model knows only")
        expect(page.locator("#legend dt:visible")).to_contain_text(["Passes", "Masks", "Tints"])
        suggestions = page.locator("#examples button")
        expect(suggestions).to_have_text(["a", "b", "c", "d"])
        page.fill("#message", "a draft")
        suggestions.nth(1).click()
        expect(page.locator("#welcome")).to_be_hidden()
        expect(suggestions).to_have_text(["a", "c", "d", "e"])
        suggestions.first.click()
        expect(page.locator(".text")).to_have_text(["b", "b", "a", "a"])
        expect(page.locator("#message")).to_have_value("a draft")

        page.click("#tab-infill")  # with no example stored, the gap is a word of a stock prompt
        assert [page.input_value("#before"), page.input_value("#after")] == ["The capital", " France is"]


def test_every_view_fits_320_pixels_in_both_themes(pair):
    pair.set_viewport_size({"width": 320, "height": 568})
    pair.select_option("#model", "base/diffusion")
    assert pair.evaluate(SCROLLS_SIDEWAYS) == []
    pair.select_option("#model", "diffusion")
    send(pair, f"{'w' * 50}\n```\n{'c' * 50}\n```")
    expect(pair.locator(".formatted pre")).to_have_count(2)
    assert pair.evaluate(SCROLLS_SIDEWAYS) == []
    for button in (".edit", "#tab-infill", "#toggle-sidebar", "#chat-list button", "#chat-dialog [value=delete]"):
        pair.click(button)
        assert pair.evaluate(SCROLLS_SIDEWAYS) == []
    pair.get_by_text("Keep it").click()

    open_settings(pair)
    assert pair.evaluate(SCROLLS_SIDEWAYS) == []
    expect(pair.locator("#sidebar")).to_be_hidden()
    colours = []
    for theme in ("light", "dark"):
        pair.select_option("#theme", theme)
        colours.append(pair.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert colours == ["rgb(255, 255, 255)", "rgb(21, 22, 27)"]


def test_a_suggestion_brings_up_no_keyboard_on_a_touch_screen(browser, server):
    with browser.new_context(has_touch=True, is_mobile=True, reduced_motion="reduce") as phone:
        page = phone.new_page()
        page.goto(server.address)
        page.tap("#examples button")
        expect(page.locator(".race")).to_contain_text("finished first")
        expect(page.locator("#message")).not_to_be_focused()
