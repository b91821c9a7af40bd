"""Past chats: the list, edits, drafts, two tabs, a full store, the export, and what the last release stored."""

import json
from pathlib import Path

from helpers import read_json
from page_actions import (
    LONG,
    edit,
    export_all,
    import_file,
    manage_chat,
    open_page,
    open_settings,
    send,
    sent_body,
    set_fields,
)
from playwright.sync_api import expect

from tasks import custom

# What the page of release bf1b882 kept in localStorage after a chat with that release's echo server ("stored"), and
# what it then showed of each reply after a reload ("shown", the texts of CARD_PARTS).
OLD_HISTORY = Path(__file__).with_name("history_bf1b882.json")
CARD_PARTS = ["h2", ".text", ".note", ".stats", "output"]
STORED_RECORDS = "kind => import('/static/js/store.js').then(store => store.read('kind', kind))"


def test_new_chat_loses_neither_turns_nor_drafts_and_delete_asks(page):
    titles = page.locator("#chat-list a")
    send(page, "slow " * 20, wait=False)
    page.fill("#message", "a draft")
    page.click("#new-chat")
    expect(page.locator("#message")).to_be_empty()
    send(page, "fresh")
    expect(page.locator(".text")).to_have_text(["fresh"])
    titles.last.click()
    expect(page.locator(".text")).to_have_text(["slow " * 20])  # it was finished out of sight
    expect(page.locator("#send")).to_be_visible()
    page.reload()
    expect(page.locator("#message")).to_have_value("a draft")
    expect(page.locator(".text")).to_have_text(["slow " * 20])

    manage_chat(page, "slow")
    page.keyboard.type("<b>Named</b>\n")
    expect(titles).to_have_text(["fresh", "<b>Named</b>"])
    for answer, left in [("Keep it", ["fresh", "<b>Named</b>"]), ("Delete", ["fresh"])]:
        manage_chat(page, "Named").get_by_text("Delete").click()
        page.locator("#delete-dialog").get_by_role("button", name=answer).click()
        expect(titles).to_have_text(left)
    expect(page.locator("#welcome")).to_be_visible()
    assert [record["text"] for record in page.evaluate(STORED_RECORDS, "question")] == ["fresh"]
    assert len(page.evaluate(STORED_RECORDS, "reply")) == 1


def test_an_edit_starts_a_branch_and_the_old_one_stays(page):
    for text in ("one", "two", "three"):
        send(page, text)
    turn = page.locator(".turn").nth(1)
    edit(turn, "x" * 600)
    expect(turn.locator(".editor .error")).to_contain_text("Shorten it")
    expect(turn.locator(".editor textarea")).to_have_value("x" * 600)
    page.keyboard.press("Escape")
    expect(page.locator(".text")).to_have_text(["one", "two", "three"])

    edit(turn, "deux")
    expect(page.locator(".text")).to_have_text(["one", "deux"])
    expect(page.locator("#send")).to_be_visible()
    contents = [message["content"] for message in sent_body(page, "trois")["messages"]]
    assert contents == ["one", "one", "deux", "deux", "trois"]
    page.reload()
    expect(turn.locator(".asked .versions span")).to_have_text("2 / 2")
    turn.locator(".asked .earlier").click()
    expect(page.locator(".text")).to_have_text(["one", "two", "three"])


def test_a_draft_stays_with_its_chat_through_a_suggestion_and_a_deletion(page):
    box = page.locator("#message")
    box.fill("a draft")
    page.click("#examples button")
    expect(page.locator(".text")).to_have_text(["<i>An example</i>"])
    page.reload()
    expect(box).to_have_value("a draft")
    page.click("#new-chat")
    expect(box).to_be_empty()
    box.fill("another")

    page.click("#chat-list a")
    expect(box).to_have_value("a draft")
    manage_chat(page, "An example").get_by_text("Delete").click()
    page.click("#delete-dialog .danger")
    expect(page.locator("#welcome")).to_be_visible()
    page.reload()
    expect(box).to_have_value("a draft\nanother")


def test_an_unsent_edit_outlives_a_reload_and_a_look_at_another_chat(page):
    send(page, "one")
    page.click(".edit")
    page.keyboard.type(" more")
    page.click("#new-chat")
    page.go_back()
    expect(page.locator(".editor textarea")).to_have_value("one more")
    page.reload()
    page.click(".resend")
    expect(page.locator(".text")).to_have_text(["one more"])
    page.reload()
    expect(page.locator(".question")).to_be_visible()


def test_a_message_that_only_starts_like_a_command_is_sent(page):
    send(page, "/help me")
    expect(page.locator(".text")).to_have_text(["/help me"])


def test_two_tabs_keep_each_others_turns(page, profile):
    send(page, "one")
    other = open_page(profile, page.url)
    send(page, "two")
    open_settings(other)
    other.select_option("#theme", "dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    expect(other.locator(".text")).to_have_text(["one", "two"])
    send(other, "three")
    expect(page.locator(".text")).to_have_text(["one", "two", "three"])

    # A tab that has not yet heard of the other's turn makes its own a second version of it.
    page.evaluate("BroadcastChannel.prototype.postMessage = () => {}")
    send(page, "four")
    send(other, "vier")
    expect(page.locator(".question").last).to_have_text("vier")
    page.reload()
    expect(page.locator(".text")).to_have_text(["one", "two", "three", "vier"])
    page.locator(".asked .earlier").last.click()
    expect(page.locator(".text")).to_have_text(["one", "two", "three", "four"])

    # A reply that is being written does not bring back a chat that the other tab deletes.
    send(other, "slow " * 20, wait=False)
    manage_chat(page, "one").get_by_text("Delete").click()
    page.click("#delete-dialog .danger")
    expect(other.locator("#welcome")).to_be_visible()
    other.reload()
    assert other.evaluate(STORED_RECORDS, "reply") == []


def test_a_full_store_is_reported_until_there_is_room(profile, server):
    page = profile.new_page()
    devtools = profile.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.address, "quotaSize": 1_000_000})
    page.goto(server.address)
    send(page, "old")
    # The old chat takes more and more of the room, until not even a small record fits.
    page.evaluate(FILL_THE_STORE)
    page.click("#new-chat")
    send(page, LONG)
    expect(page.locator("#store-full")).to_be_visible()
    with page.expect_download() as download:
        manage_chat(page, "one two").get_by_text("Export", exact=True).click()
    backup = read_json(Path(download.value.path()))
    assert LONG in [record.get("text") for record in backup["records"]]
    another_chat = {"kind": "chat", "id": "b", "chatId": "b", "title": LONG * 100, "updated": 0}
    import_file(page, json.dumps(backup | {"records": [another_chat]}))
    expect(page.locator("#file-notice")).to_contain_text("Nothing was imported. The browser has no room")
    expect(page.locator("#chat-list a")).to_have_count(2)
    page.once("dialog", lambda question: question.dismiss())
    with page.expect_event("dialog") as question:
        page.evaluate("location.reload()")
    assert question.value.type == "beforeunload"

    manage_chat(page, "old").get_by_text("Delete").click()
    page.click("#delete-dialog .danger")
    expect(page.locator("#store-full")).to_be_hidden()
    page.reload()
    expect(page.locator(".text")).to_have_text([LONG, LONG])

    # Clearing the site's data closes the database under the page.
    devtools.send("Storage.clearDataForOrigin", {"origin": server.address, "storageTypes": "indexeddb"})
    send(page, "more")
    expect(page.locator("#store-full")).to_be_visible()


FILL_THE_STORE = """async () => {
  const database = await new Promise((resolve) => {
    indexedDB.open("nanochat-diffusion").onsuccess = (event) => resolve(event.target.result);
  });
  const add = (size) => new Promise((resolve) => {
    const transaction = database.transaction("records", "readwrite");
    const ballast = crypto.getRandomValues(new Uint8Array(size));
    transaction.objectStore("records").put({ id: Math.random(), chatId: location.hash.slice(1), ballast });
    transaction.oncomplete = () => resolve(true);
    transaction.onabort = () => resolve(false);
  });
  for (const size of [60000, 6000, 600]) while (await add(size));
}"""


def test_the_export_is_data_for_fine_tuning_with_the_system_prompt(pair, tmp_path):
    set_fields(pair, system="Be brief.")
    assert sent_body(pair, "one")["messages"][0] == {"role": "system", "content": "Be brief."}
    set_fields(pair, max_tokens=2)
    send(pair, "two")
    set_fields(pair, max_tokens="", length=1)  # which only one of the two has
    send(pair, "three")
    pair.reload()
    expect(pair.locator("#system-line")).to_have_text("System prompt: Be brief.")
    for text in ("cut", "off", "too"):  # with more such chats than others, chat_sft would refuse the file
        pair.click("#new-chat")
        set_fields(pair, max_tokens=2, length="")
        send(pair, text)
    manage_chat(pair, "cut").get_by_text("Export as training data").click()
    expect(pair.locator("#file-notice")).to_contain_text("Nothing was exported")
    pair.click("#new-chat")
    pair.route("**/api/generate", lambda route: route.abort())
    send(pair, "A chat that got no reply has no line.")
    with pair.expect_download() as download:
        pair.click("#export-training")
    path = tmp_path / download.value.suggested_filename
    download.value.save_as(path)
    expect(pair.locator("#file-notice")).to_contain_text("Left out 4 chats with nothing to learn.")

    expected = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "Be brief.\n\none"},  # the models echo the system prompt too
        {"role": "user", "content": "two"},
        {"role": "assistant", "content": "tw", "weight": 0},  # it was cut off
        {"role": "user", "content": "three"},
    ]
    sides = [[*expected, {"role": "assistant", "content": reply}] for reply in ("#", "three")]
    reading = custom.read([str(path)])
    assert [entry.messages for entry in reading.entries] == sides
    assert reading.notes == []
    assert [len(part) for part in custom.sft_mixtures([str(path)], None)] == [1, 1]


def test_a_chat_that_release_bf1b882_stored_opens_whole_and_goes_on(profile, server):
    old = read_json(OLD_HISTORY)
    old_replies = [reply for turn in old["stored"]["turns"] for reply in turn["replies"]]
    page = profile.new_page()
    page.goto(f"{server.address}/health")  # the same origin, and no script that would store anything
    for _ in range(2):  # as when two tabs start together
        page.evaluate("text => localStorage.setItem('nanochat-diffusion', text)", json.dumps(old["stored"]))
        page.goto(server.address)
        expect(page.locator("#chat-list a")).to_have_text(["one three"])
    assert page.evaluate("localStorage.getItem('nanochat-diffusion')") is None
    page.reload()

    expect(page.locator(".question")).to_have_text([turn["question"] for turn in old["stored"]["turns"]])
    cards = page.locator(".reply").all()
    assert [[card.locator(part).text_content() for part in CARD_PARTS] for card in cards] == old["shown"]
    for old_reply, record in zip(old_replies, page.evaluate(STORED_RECORDS, "reply"), strict=True):
        assert {key: record[key] for key in old_reply} == old_reply
    expect(page.locator("#model")).to_have_value(old["stored"]["turns"][-1]["replies"][0]["model"])
    empty_chat = open_page(profile, server.address)
    for name, value in old["stored"]["settings"].items():
        field = empty_chat.locator(f"#{name}")
        assert (field.is_checked() if name == "refine" else field.input_value()) == value

    import_file(page, export_all(page))
    expect(page.locator("#file-notice")).to_have_text("1 chat was here already.")

    block_card = cards[1]
    block_card.locator(".replay input").fill("1")
    assert "".join(block_card.locator(".drafted").all_text_contents()) == "ne th?e"
    block_card.locator(".replay input").fill("2")
    expect(block_card.locator("del")).to_have_text("?e")

    page.select_option("#model", "diffusion")
    page.select_option("#versus", "")
    history = "".join(message["content"] for message in sent_body(page, "new")["messages"])
    expect(page.locator(".text").last).to_have_text("new")
    assert history.count("one three") == 2 and history.count("twö") == 2
