"""The page, in Chromium."""

import json
import os
import shutil
from pathlib import Path

import pytest
from echo_server import serve, serve_engines
from helpers import random_model, read_json
from playwright.sync_api import expect, sync_playwright
from sentence_models import WORDS, bidirectional

from nanochat.engine import Engine

LONG = "one two three four five six seven eight"
# What the page of release bf1b882 kept in localStorage after a chat with that release's echo server ("stored"), and
# what it then showed of each reply after a reload ("shown", the texts of CARD_PARTS).
OLD_HISTORY = Path(__file__).with_name("history_bf1b882.json")
CARD_PARTS = ["h2", ".text", ".note", ".stats", "output"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def server():
    with serve() as running:
        yield running


@pytest.fixture
def page(browser, server):
    """A test fails if the page throws an error, or fetches anything from elsewhere."""
    errors = []
    urls = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.address)
        expect(page.locator("#message")).to_be_focused()
        yield page
        assert errors == []
        assert [url for url in urls if not url.startswith(server.address)] == []


def send(page, text, wait=True):
    page.fill("#message", text)
    page.keyboard.press("Enter")
    if wait:
        expect(page.locator("#send")).to_be_visible(timeout=15_000)


def test_masks_resolve_into_words_and_can_be_replayed(page):
    page.select_option("#versus", "")
    send(page, LONG, wait=False)
    text = page.locator(".text")
    page.wait_for_selector(".text:has(.mask):has(.written)")
    expect(text).to_have_text(LONG)
    expect(page.locator("#send")).to_be_visible()
    assert page.locator(".mask").count() == 0
    tints = page.locator(".written").evaluate_all("spans => spans.map(s => getComputedStyle(s).backgroundColor)")
    assert len(set(tints)) > 3
    page.locator(".replay input").press("Home")
    expect(page.locator(".mask")).to_have_count(16)
    page.locator(".replay input").press("End")
    expect(text).to_have_text(LONG)


def test_two_models_side_by_side_and_a_reload(page):
    page.keyboard.type(f"{LONG}\n")
    expect(page.locator("#stop")).to_be_visible()
    expect(page.locator("#send")).to_be_visible(timeout=15_000)
    for _ in range(2):
        expect(page.locator(".reply h2")).to_have_text(["diffusion · plain MDLM", "ar · AR"])
        expect(page.locator(".text")).to_have_text([LONG, LONG])
        diffusion, ar = page.locator(".stats").all_inner_texts()
        assert "39 tokens in 40 forward passes" in ar and "first text" in ar and "tokens/s" in ar
        assert int(diffusion.split()[3]) <= 12
        page.reload()
    page.click("#new-chat")
    page.reload()
    expect(page.locator("#welcome")).to_be_visible()


def test_stop_and_regenerate(page):
    page.select_option("#versus", "")
    send(page, "slow " * 70, wait=False)
    page.wait_for_selector(".written")
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_have_text("Stopped.")
    assert len(page.inner_text(".text")) < 200
    page.fill("#max_tokens", "9")
    page.click(".regenerate")
    expect(page.locator(".text")).to_have_text("slow slow")
    expect(page.locator(".note")).to_contain_text("Cut off")


def test_a_new_chat_gets_none_of_the_old_reply(page):
    send(page, "slow " * 70, wait=False)
    page.wait_for_selector(".written")
    page.click("#new-chat")
    send(page, "fresh")
    page.wait_for_timeout(400)
    expect(page.locator(".text")).to_have_text(["fresh", "fresh"])
    page.reload()
    expect(page.locator(".text")).to_have_text(["fresh", "fresh"])


def test_html_stays_text_and_code_gets_a_block(page):
    html = '<img src=x onerror="document.title=1"><b>é🌍</b>'
    expect(page.locator("#examples button")).to_have_text("<i>An example</i>")
    send(page, f"{html}\n```html\n<script>alert(1)</script>\n```\nafter")
    expect(page.locator(".text pre")).to_have_text(["<script>alert(1)</script>"] * 2)
    for part in (".question", ".text"):
        expect(page.locator(part).first).to_contain_text(html)
    assert page.locator("main :is(img, b, i, script)").count() == 0 and "```" not in page.inner_text(".text")


def test_selected_words_are_rewritten_by_mouse_or_keyboard(page):
    page.select_option("#versus", "")
    send(page, "one twö three")
    page.click(".rewrite")
    expect(page.locator(".note")).to_contain_text("Select some words")
    page.locator(".text span", has_text="w").dblclick()
    page.click(".rewrite")
    expect(page.locator(".text")).to_have_text("one #### three")
    expect(page.locator("#send")).to_be_visible()
    page.evaluate("getSelection().removeAllRanges()")
    page.locator(".text").focus()
    for key in ("ArrowRight", "ArrowRight", "Shift+ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".text")).to_have_text("o## #### three")


def test_infill_with_a_base_model(page):
    page.click("#tab-infill")
    expect(page.locator("#model")).to_have_value("base/diffusion")
    for field, value in {"#before": "left", "#gap": "3", "#after": "right"}.items():
        page.fill(field, value)
    page.click("#fill")
    expect(page.locator("#filled .text")).to_have_text("left### right")


def test_infill_needs_no_length_and_can_be_rewritten(browser):
    with serve_engines([bidirectional()]) as address, browser.new_context() as context:
        page = context.new_page()
        page.goto(address)
        page.click("#tab-infill")
        for field, value in {"#before": "Mia li", "#after": "rice.", "#max_tokens": "12", "#seed": "1"}.items():
            page.fill(field, value)
        page.click("#fill")
        expect(page.locator("#filled .reply")).to_have_attribute("aria-busy", "false", timeout=15_000)
        assert "".join(page.locator(".written").all_text_contents()) == "kes to eat a lot of "
        expect(page.locator(".text")).to_have_text("Mia likes to eat a lot of rice.")
        expect(page.locator(".note")).to_be_empty()

        page.locator(".written", has_text="lot").dblclick()
        page.click(".rewrite")
        expect(page.locator(".stats")).to_contain_text("1 tokens in 1 forward pass", timeout=15_000)
        assert page.inner_text(".text").count("rice.") == 1


def test_only_controls_that_the_model_has_are_shown_and_sent(page):
    page.select_option("#versus", "")
    page.fill("#length", "5")
    page.check("#refine")
    send(page, LONG)
    expect(page.locator(".text")).to_have_text("#####")
    page.select_option("#model", "ar")
    for control in ("#order", "#steps", "#block", "#refine", "#length"):
        expect(page.locator(control)).to_be_hidden()
    send(page, "plain")
    expect(page.locator(".text").last).to_have_text("plain")
    expect(page.locator(".rewrite").last).to_be_hidden()
    send(page, "/temperature 0.3")
    send(page, "/topk 999")
    expect(page.locator("#notice")).to_have_text("topk must be from 0 to 200.")
    expect(page.locator("#temperature")).to_have_value("0.3")


def test_a_history_that_outgrows_the_context(page):
    page.select_option("#versus", "")
    page.fill("#steps", "1")
    for letter in "abc":
        send(page, letter * 90)
    expect(page.locator(".note").last).to_contain_text("oldest 2 messages")
    send(page, "d" * 600)
    expect(page.locator(".note").last).to_contain_text("Shorten it")
    send(page, "still here")
    expect(page.locator(".text").last).to_have_text("still here")


def test_phone_width_and_themes(page):
    page.set_viewport_size({"width": 360, "height": 640})
    send(page, "w" * 80)
    assert page.evaluate("[document.documentElement, scroller].every(e => e.scrollWidth <= e.clientWidth)")
    expect(page.locator("#settings")).to_be_hidden()
    page.click("#toggle-settings")
    colours = []
    for theme in ("light", "dark"):
        page.select_option("#theme", theme)
        colours.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert colours == ["rgb(255, 255, 255)", "rgb(21, 22, 27)"]


def test_the_page_asks_for_the_key(browser):
    with serve(api_key="secret") as server, browser.new_context() as context:
        page = context.new_page()
        page.goto(server.address)
        page.fill("#key", "secret")
        page.keyboard.press("Enter")
        page.click("#examples button")
        expect(page.locator(".text").first).to_have_text("<i>An example</i>")


def test_a_reload_in_mid_reply_keeps_what_there_was(page):
    send(page, "slow " * 70, wait=False)
    page.wait_for_selector(".written")
    page.reload()
    expect(page.locator(".note")).to_have_text(["Stopped.", "Stopped."])
    assert page.locator(".written").count() > 0


def test_rewriting_in_a_code_block_keeps_its_fence(page):
    page.select_option("#versus", "")
    send(page, "```\nab cd\n```")
    page.locator(".text pre span").first.dblclick()
    page.click(".rewrite")
    expect(page.locator(".text pre")).to_have_text("## cd")


def test_a_block_models_drafts_are_accepted_or_rejected(browser):
    with serve(with_block=True) as server, browser.new_context() as context:
        page = context.new_page()
        page.goto(server.address)
        expect(page.locator("#mode")).to_be_hidden()
        page.select_option("#model", "block")
        page.select_option("#versus", "")
        expect(page.locator("#order")).to_be_hidden()
        send(page, "one three")
        expect(page.locator(".text")).to_have_text("one three")
        page.locator(".replay input").fill("1")
        assert "".join(page.locator(".drafted").all_text_contents()) == "ne th?e"
        page.locator(".replay input").fill("2")
        expect(page.locator(".text del")).to_have_text("?e")
        assert "".join(page.locator(".written").all_text_contents()) == "one thr"
        page.select_option("#mode", "causal")
        page.click(".regenerate")
        expect(page.locator(".stats")).to_contain_text("9 tokens in 10 forward passes")
        page.select_option("#mode", "diffusion")
        expect(page.locator("#order")).to_be_visible()


def test_each_block_model_is_offered_its_own_modes(browser):
    engines = [
        Engine(name, random_model("block", WORDS.vocab_size, seq_len=64, draft_head=name == "head"), WORDS, False)
        for name in ("head", "plain")
    ]
    with serve_engines(engines) as address, browser.new_context() as context:
        page = context.new_page()
        page.goto(address)
        offered = page.locator("#mode option:not([hidden])")
        expect(offered).to_have_text(["default (auto)", "auto", "causal", "diffusion", "speculative", "parallel"])
        page.select_option("#mode", "parallel")
        expect(page.locator("#mode-help")).to_contain_text("a whole block a pass")
        for field, value in {"#max_tokens": "16", "#seed": "1"}.items():
            page.fill(field, value)
        send(page, "Mia")  # side by side, where the second model keeps its default
        expect(page.locator(".stats")).to_contain_text(["tokens in", "tokens in"])

        page.select_option("#versus", "")
        page.select_option("#model", "plain")
        expect(offered).to_have_text(["default (causal)", "causal", "diffusion", "speculative"])
        expect(page.locator("#mode")).to_have_value("")


def test_a_chat_that_release_bf1b882_stored_opens_whole_and_goes_on(browser):
    old = read_json(OLD_HISTORY)
    with serve(with_block=True) as server, browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{server.address}/health")  # the same origin, and no script that would store anything
        page.evaluate("text => localStorage.setItem('nanochat-diffusion', text)", json.dumps(old["stored"]))
        page.goto(server.address)
        expect(page.locator(".question")).to_have_text([turn["question"] for turn in old["stored"]["turns"]])
        cards = page.locator(".reply").all()
        assert [[card.locator(part).text_content() for part in CARD_PARTS] for card in cards] == old["shown"]

        block_card = cards[1]
        block_card.locator(".replay input").fill("1")
        assert "".join(block_card.locator(".drafted").all_text_contents()) == "ne th?e"
        block_card.locator(".replay input").fill("2")
        expect(block_card.locator("del")).to_have_text("?e")

        send(page, "/topk")  # which changes nothing, and stores everything again
        assert json.loads(page.evaluate("localStorage.getItem('nanochat-diffusion')")) == old["stored"]

        page.select_option("#model", "diffusion")
        send(page, "new")
        expect(page.locator(".turn").last.locator(".text")).to_have_text(["new", "new"])
        history = bytes(token for token in server.diffusion.inputs[0] if token < 256).decode()
        assert history.count("one three") == 2 and history.count("twö") == 2
