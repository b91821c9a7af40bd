"""Export all, and Import."""

import json

from page_actions import edit, export_all, import_file, open_page, send, set_fields
from playwright.sync_api import expect


def records_by_id(backup):
    return {record["id"]: record for record in json.loads(backup)["records"]}


def test_a_backup_restores_every_version_in_another_browser_and_overwrites_nothing(pair, browser, server):
    set_fields(pair, system="Hi.")
    send(pair, "one")
    send(pair, "twö")
    edit(pair.locator(".turn").last, "deux")
    expect(pair.locator("#send")).to_be_visible()
    pair.locator(".regenerate").last.click()
    expect(pair.locator("#send")).to_be_visible()
    pair.click("#new-chat")
    pair.route("**/api/generate", lambda route: route.abort())
    send(pair, "unanswered")
    pair.reload()  # so that the first chat is not in memory
    backup = export_all(pair)

    # An earlier backup, made while a reply was being written.
    early = json.loads(backup)
    next(record for record in early["records"] if record.get("frames"))["frames"] = []

    with browser.new_context(reduced_motion="reduce") as elsewhere:
        page = open_page(elsewhere, server.address)
        notice = page.locator("#file-notice")
        import_file(page, json.dumps(early))
        expect(notice).to_have_text("Imported 2 chats.")
        import_file(page, backup)
        expect(notice).to_have_text("Added what was missing to 1 chat. 1 chat was here already.")
        page.reload()
        assert records_by_id(export_all(page)) == records_by_id(backup)

        expect(page.locator("#chat-list a")).to_have_text(["unanswered", "one"])
        page.locator("#chat-list a").last.click()
        expect(page.locator(".versions:visible span")).to_have_text(["2 / 2", "2 / 2"])
        page.locator(".asked .earlier").last.click()
        send(page, "three")
        before = export_all(page)
        import_file(page, backup)
        expect(notice).to_have_text("2 chats were here already.")
        expect(page.locator(".question")).to_have_text(["one", "twö", "three"])
        assert export_all(page) == before


def test_a_bad_file_changes_nothing_and_gets_one_message(page):
    send(page, "one")
    backup = export_all(page)
    chat_id = page.url.partition("#")[2]

    def with_new_turn(question=(), reply=(), others=()):
        common = {"chatId": chat_id, "created": 0}
        records = [
            common | {"kind": "question", "id": "q", "slot": f"after {chat_id}", "text": "new", "columns": 1},
            common | {"kind": "reply", "id": "r", "slot": "reply 0 to q", "model": "ar", "frames": []},
        ]
        records[0].update(question)
        records[1].update(reply)
        return json.dumps(json.loads(backup) | {"records": [*records, *others]})

    empty_frame = {"changes": [], "size": 3, "written": 3, "passes": 1, "seconds": 1}
    circle = {"kind": "choice", "id": "after q", "chatId": chat_id, "chosen": "q"}
    files = [
        ("", "not a whole backup"),
        (backup[:-20], "not a whole backup"),
        ('{"messages": []}\n', "not a whole backup"),
        (json.dumps(json.loads(backup) | {"version": 2}), "newer release"),
        (with_new_turn(others=[None]), "damaged"),
        (with_new_turn(question={"text": 5}), "damaged"),
        (with_new_turn(question={"columns": 2}), "damaged"),
        (with_new_turn(reply={"frames": [empty_frame]}), "damaged"),
        (with_new_turn(others=[circle]), "damaged"),
        (backup.replace(chat_id, "another"), "damaged"),  # its records would overwrite those of the first
    ]
    for text, reason in files:
        page.evaluate("document.getElementById('file-notice').textContent = ''")
        import_file(page, text)
        expect(page.locator("#file-notice.error")).to_contain_text(reason)
    page.reload()
    assert records_by_id(export_all(page)) == records_by_id(backup)

    import_file(page, with_new_turn())
    expect(page.locator("#file-notice")).to_have_text("Added what was missing to 1 chat.")
    expect(page.locator(".asked .versions span")).to_have_text("2 / 2")
