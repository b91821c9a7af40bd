"""The slowed replay and the race. The tests move the page's clock themselves."""

import json

import pytest
from page_actions import LONG, SLOW, hold_the_clock, run_clock_until, send, sent_body, start_replay
from playwright.sync_api import expect


@pytest.mark.parametrize("model", ["diffusion", "block"])
def test_stop_ends_a_slowed_replay_where_it_is(page, model):
    page.select_option("#model", model)
    hold_the_clock(page)
    start_replay(page, LONG)
    run_clock_until(page, page.locator(".text .written"))
    assert page.locator(".text :is(.mask, .drafted)").count() > 0
    on_screen = page.text_content(".text")
    page.click("#stop")
    page.clock.run_for(5000)
    for _ in range(2):
        expect(page.locator(".note")).to_have_text("Stopped.")
        assert page.text_content(".text") == on_screen != LONG
        page.reload()

    # The chat goes on from no more than was seen, and without masks or drafts.
    page.emulate_media(reduced_motion="reduce")
    page.clock.resume()
    said = [message["content"] for message in sent_body(page, "next")["messages"] if message["role"] == "assistant"]
    assert LONG.startswith("".join(said)) and on_screen.startswith("".join(said))


def test_enter_skips_a_replay_and_a_double_click_does_not_stop_one(page):
    hold_the_clock(page)
    page.fill("#message", LONG)
    page.dblclick("#send")
    expect(page.locator(".stats")).to_contain_text("slower than it ran")
    start_replay(page, "two")
    expect(page.locator(".text").first).to_have_text(LONG)
    page.locator(".text").last.press("Enter")
    expect(page.locator(".text")).to_have_text([LONG, "two"])
    expect(page.locator(".note")).to_have_text(["", ""])


def test_the_focus_stays_in_a_reply_whose_tokens_give_way_to_markdown(page):
    hold_the_clock(page)
    start_replay(page, "**bold**")
    page.locator(".text").press("Enter")
    expect(page.locator(".formatted strong")).to_be_visible()
    expect(page.locator(".view")).to_be_focused()


def test_a_message_waits_for_a_reply_that_is_still_being_written(page):
    send(page, "slow " * 20, wait=False)
    send(page, "next", wait=False)
    expect(page.locator(".text")).to_have_text(["slow " * 20, "next"])
    expect(page.locator("#message")).to_be_empty()


def stream(n_passes, seconds_a_pass):
    """A reply of one letter a pass, whose timings are known."""
    events = [{"seed": 1, "dropped": 0}]
    for passes in range(n_passes + 1):
        changes = [[passes - 1, 97, [97], 1.0, False]] if passes else []
        finish = "stop" if passes == n_passes else None
        sizes = {"size": passes, "written": passes, "passes": passes, "drafted": 0}
        events.append({"changes": changes, "seconds": passes * seconds_a_pass, "struck": "", "finish": finish} | sizes)
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def test_a_race_is_run_on_one_clock_and_won_by_time_and_not_by_passes(pair):
    streams = {"diffusion": stream(4, 0.010), "ar": stream(10, 0.002)}
    pair.route("**/api/generate", lambda route: route.fulfill(body=streams[route.request.post_data_json["model"]]))
    hold_the_clock(pair)
    start_replay(pair, "go")
    expect(pair.locator(".stats")).to_have_text(["Shown 30× slower than it ran."] * 2)
    pair.clock.run_for(350)  # 11.7 ms of the models' time
    expect(pair.locator(".time")).to_have_text(["10 ms · 1 pass", "10 ms · 5 passes"])
    pair.clock.run_for(350)
    expect(pair.locator(".time")).to_have_text(["20 ms · 2 passes", "20 ms · 10 passes"])
    expect(pair.locator(".reply:has(.first:visible) h2")).to_have_text(["ar · AR"])
    pair.clock.run_for(600)
    expect(pair.locator(".race")).to_have_text("ar finished first: 20 ms for 10 passes, against 40 ms for 4 passes.")
    expect(pair.locator(".race-terms")).to_have_text(
        "Each time counts only that model's own passes. Both were shown 30× slower."
    )


def test_a_real_race_outlives_a_reload_and_a_stopped_one_has_no_verdict(pair):
    send(pair, LONG)
    for _ in range(2):
        expect(pair.locator(".reply h2")).to_have_text(["diffusion · plain MDLM", "ar · AR"])
        expect(pair.locator(".text")).to_have_text([LONG, LONG])
        diffusion, ar = pair.locator(".stats").all_inner_texts()
        assert "39 tokens in 40 forward passes" in ar and "first text" in ar and "tokens/s" in ar
        assert int(diffusion.split()[3]) <= 12
        expect(pair.locator(".race")).to_contain_text("for 40 passes")
        pair.reload()

    pair.click("#new-chat")
    send(pair, SLOW, wait=False)
    turn = pair.locator(".turn")
    expect(turn.locator(".text .written").first).to_be_visible()
    pair.reload()
    expect(turn.locator(".note")).to_have_text(["Stopped.", "Stopped."])
    assert turn.locator(".text .written").count() > 0
    expect(turn.locator(".race")).to_be_empty()
