"""What a newcomer must be told, and must be able to see on a phone."""

from echo_server import BYTES, SPECIAL, serve_engines
from helpers import random_model, scripted_ar
from page_actions import SLOW, hold_the_clock, open_page, send, start_replay
from playwright.sync_api import expect

from nanochat.engine import Engine

PHONE = {"width": 320, "height": 568}


def calculating(tokens):
    """The text of a model that answers a first message with a call."""
    prompt = tokens[: tokens.index(SPECIAL["assistant_start"]) + 1]
    call = [SPECIAL["python_start"], *b"47*23", SPECIAL["python_end"]]
    return prompt + call + [SPECIAL["assistant_end"]] * len(tokens)


def test_two_small_models_are_described_with_their_limits_and_their_calculator(profile):
    engines = []
    for context in (64, 128):
        model = scripted_ar(random_model("ar", BYTES.vocab_size, seq_len=context), calculating)
        engines.append(Engine(f"ar{context}", model, BYTES, is_chat=True, description="It knows sums."))
    with serve_engines(engines) as address:
        page = open_page(profile, address)
        expect(page.locator("#welcome-text")).to_contain_text("About each of the two: It knows sums.")
        expect(page.locator("#max_tokens")).to_have_attribute("placeholder", "64 and 128")
        page.select_option("#versus", "")
        expect(page.locator("#welcome-text")).not_to_contain_text("each of the two")
        expect(page.locator("#max_tokens")).to_have_attribute("placeholder", "64")
        send(page, "sum")
        expect(page.locator(".text")).to_have_text("<<47*23=1081>>")
        expect(page.get_by_text("is a calculator call")).to_be_visible()


def test_escape_closes_a_panel_that_covers_the_chat_before_it_stops_the_reply(page):
    page.set_viewport_size(PHONE)
    expect(page.locator("#sidebar")).to_be_hidden()
    send(page, SLOW, wait=False)
    for panel in ("sidebar", "settings"):
        page.click(f"#toggle-{panel}")
        expect(page.locator("#chat")).to_be_hidden()
        page.keyboard.press("Escape")
        expect(page.locator("#stop")).to_be_visible()
        expect(page.locator(f"#toggle-{panel}")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_have_text("Stopped.")
    expect(page.locator(".about-calls")).to_be_hidden()


def test_both_replies_of_a_race_stay_in_sight_on_a_phone(pair):
    pair.set_viewport_size(PHONE)
    send(pair, "hi")
    hold_the_clock(pair)
    start_replay(pair, "a\nb\nc\nd\ne\nf\ng\nh\ni\nj")
    turn = pair.locator(".turn").last
    while turn.locator(".first:visible").count() == 0:
        pair.clock.run_for(50)
    for text in turn.locator(".text").all():
        expect(text).to_be_in_viewport(ratio=0.99)

    pair.clock.run_for(3000)
    expect(turn.locator(".race")).to_contain_text("finished first")
    expect(turn.locator(".heading").first).to_be_in_viewport(ratio=0.99)
    expect(turn.locator(".text").first).to_be_in_viewport(ratio=0.99)
