"""What the page's tests do in the browser."""

import json
from datetime import datetime, timedelta

from playwright.sync_api import expect

LONG = "one two three four five six seven eight"
SLOW = "slow " * 70  # the echoing models take seconds over it


def open_page(profile, address):
    page = profile.new_page()
    page.goto(address)
    expect(page.locator("#message")).to_be_focused()
    return page


def send(page, text, wait=True):
    page.fill("#message", text)
    page.keyboard.press("Enter")
    if wait:
        expect(page.locator("#send")).to_be_visible()


def sent_body(page, text):
    """Send the text, and return the body of the first request for a reply."""
    with page.expect_request("**/api/generate") as caught:
        send(page, text)
    return json.loads(caught.value.post_data)


def open_settings(page):
    if page.locator("#settings").is_hidden():
        page.click("#toggle-settings")
    if page.locator("#seed").is_hidden():
        page.click("#expert summary")


def set_fields(page, **values):
    open_settings(page)
    for name, value in values.items():
        page.fill(f"#{name}", str(value))


def edit(turn, text):
    turn.locator(".edit").click()
    turn.locator(".editor textarea").fill(text)
    turn.locator(".editor textarea").press("Enter")


def manage_chat(page, title):
    """Open the dialog in which a chat is renamed, exported or deleted."""
    page.locator("#chat-list li", has_text=title).locator("button").click()
    return page.locator("#chat-dialog")


def export_all(page):
    """Returns the backup's text."""
    with page.expect_download() as download:
        page.click("#export-all")
    return download.value.path().read_text(encoding="utf-8")


def import_file(page, text):
    with page.expect_file_chooser() as chooser:
        page.click("#import")
    chooser.value.set_files({"name": "chats.json", "mimeType": "application/json", "buffer": text.encode()})


def hold_the_clock(page):
    """From now on replies are replayed slowly, and the page's time moves only by `page.clock.run_for`."""
    page.emulate_media(reduced_motion="no-preference")
    page.clock.install(time=datetime.now())
    page.clock.pause_at(datetime.now() + timedelta(minutes=10))


def start_replay(page, text):
    """Returns when the server has sent the whole reply, and its slowed replay is about to begin."""
    send(page, text, wait=False)
    expect(page.locator(".stats").last).to_contain_text("slower than it ran")


def run_clock_until(page, locator):
    for _ in range(100):
        if locator.count() > 0:
            return
        page.clock.run_for(50)
    raise AssertionError(f"{locator} never appeared")
