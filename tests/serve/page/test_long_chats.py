"""A long chat takes no more drawing or formatting than a short one."""

from page_actions import edit, send, sent_body
from playwright.sync_api import expect

# Repeats the open chat's only turn, with its replies, under the questions "1", "2" and so on.
LENGTHEN = """async (nTurns) => {
  const { openChat: chat } = await import("/static/js/chat.js");
  const store = await import("/static/js/store.js");
  let question = chat.questions[0];
  const replies = chat.replySlots(question).map((slot) => slot.current);
  const records = [];
  for (let number = 1; number < nTurns; number += 1) {
    question = { ...question, id: `q${number}`, slot: chat.slotAfter(question).key, text: String(number) };
    const copies = chat.replySlots(question).map(({ key }, side) => ({ ...replies[side], id: `${key}!`, slot: key }));
    records.push(question, ...copies);
  }
  await store.save(records);
}"""


def test_a_long_chat_draws_its_recent_turns_and_formats_those_near_the_view(pair):
    send(pair, "**a**")
    pair.evaluate(LENGTHEN, 50)
    requests = []
    pair.on("request", lambda request: requests.append(request.url))
    pair.reload()
    turns = pair.locator(".turn")
    expect(turns.last.locator(".formatted strong").last).to_be_in_viewport()
    expect(turns).to_have_count(20)

    pair.get_by_text("Show 30 earlier turns").click()
    expect(turns).to_have_count(50)
    expect(turns.nth(30)).to_be_in_viewport()
    turns.first.scroll_into_view_if_needed()
    expect(turns.first.locator(".formatted strong")).to_have_count(2)
    expect(turns.nth(15).locator(".formatted strong")).to_have_count(0)
    assert sum(url.endswith("/markdown") for url in requests) < 60  # of 100 replies

    # A turn stays in its place when its other version has a long branch.
    edit(turns.nth(1), "b")
    expect(turns).to_have_count(2)
    turns.nth(1).locator(".asked .earlier").click()
    expect(turns).to_have_count(50)

    # The model gets the turns that are not drawn too.
    messages = sent_body(pair, "last")["messages"]
    assert [message["content"] for message in messages[::2]] == ["**a**", *map(str, range(1, 50)), "last"]
    expect(turns).to_have_count(20 + 1)
    expect(turns.last.locator(".text")).to_have_text(["last", "last"])
    expect(turns.last).to_be_in_viewport()
