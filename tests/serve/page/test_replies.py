"""A reply's card: its passes, its versions, its Markdown, and the keyboard in it."""

from echo_server import serve_engines
from page_actions import LONG, SLOW, open_page, open_settings, send, sent_body, set_fields
from playwright.sync_api import expect
from sentence_models import bidirectional

from nanochat.serve.app import STATIC


def selected_text(page):
    return page.evaluate("getSelection().toString()")


def test_the_page_uses_all_of_its_modules(page):
    urls = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    loaded = {url.split("/")[-1] for url in urls if url.endswith(".js")}
    assert loaded == {path.name for path in STATIC.glob("js/*.js")}


def test_tints_and_the_slider_show_the_passes(page):
    send(page, LONG)
    text = page.locator(".text")
    expect(text).to_have_text(LONG)
    tints = text.locator(".written").evaluate_all("spans => spans.map(s => getComputedStyle(s).backgroundColor)")
    assert len(set(tints)) > 3
    page.locator(".replay input").press("Home")
    expect(text.locator(".mask")).to_have_count(16)
    page.locator(".replay input").press("End")
    expect(text).to_have_text(LONG)
    expect(text.locator(".mask")).to_have_count(0)


def test_stop_and_regenerate_keep_each_version_and_the_focus(page):
    send(page, SLOW, wait=False)
    page.wait_for_selector(".text .written")
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_have_text("Stopped.")
    stopped = page.text_content(".text")
    assert 0 < len(stopped) < len(SLOW.strip())

    set_fields(page, max_tokens=9)
    page.locator(".regenerate").press("Enter")
    expect(page.locator(".note")).to_contain_text("Cut off")
    expect(page.locator(".text")).to_have_text("slow slow")
    expect(page.locator(".regenerate")).to_be_focused()
    expect(page.locator(".reply .versions span")).to_have_text("2 / 2")
    assert sent_body(page, "next")["messages"][1]["content"] == "slow slow"

    page.reload()
    page.locator(".reply .earlier").first.click()
    expect(page.locator(".note").first).to_have_text("Stopped.")
    assert page.locator(".text").first.text_content() == stopped


def test_rewriting_by_mouse_or_keyboard_can_be_undone(page):
    send(page, "one twö three")
    page.click(".rewrite")
    expect(page.locator(".note")).to_contain_text("Select the words")
    page.locator(".text span", has_text="w").dblclick()
    page.click(".rewrite")
    expect(page.locator(".text")).to_have_text("one #### three")
    expect(page.locator("#send")).to_be_visible()

    page.click(".reply .earlier")
    expect(page.locator(".text")).to_have_text("one twö three")
    assert sent_body(page, "next")["messages"][1]["content"] == "one twö three"

    page.evaluate("getSelection().removeAllRanges()")
    text = page.locator(".text").first
    text.focus()
    for key, selection in [
        ("ArrowRight", "o"),
        ("ArrowRight", "n"),
        ("Shift+ArrowRight", "ne"),
        ("Shift+ArrowLeft", "n"),
        ("Shift+ArrowLeft", "on"),
        ("Shift+ArrowRight", "n"),
    ]:
        page.keyboard.press(key)
        assert selected_text(page) == selection
    page.keyboard.press("Enter")
    expect(text).to_have_text("o#e twö three")
    expect(text).to_be_focused()
    expect(page.locator(".reply .versions span").first).to_have_text("3 / 3")


def test_markdown_is_formatted_and_its_tokens_stay_within_reach(page):
    html = '<img src=x onerror="document.title=1"><b>é🌍</b>'
    markdown = f"**a** {html} ![p](http://127.0.0.1:9/p)\n```\n<script>cd</script>\n```"
    expect(page.locator("#examples button")).to_have_text("<i>An example</i>")
    send(page, markdown)
    formatted = page.locator(".formatted")
    expect(formatted.locator("strong")).to_have_text("a")
    expect(formatted.locator("pre")).to_have_text("<script>cd</script>")
    for part in (".question", ".formatted", "#chat-list a"):
        expect(page.locator(part)).to_contain_text(html)
    assert page.locator(":is(#turns, #chat-list, #examples) :is(img, b, i, script)").count() == 0
    expect(page.locator(".text")).to_be_hidden()

    for owner in (".reply", ".asked"):
        page.click(f"{owner} .copy")
        assert page.evaluate("navigator.clipboard.readText()") == markdown

    page.locator(".replay input").press("Home")
    expect(page.locator(".text .mask").first).to_be_visible()
    page.click(".view")
    expect(formatted).to_be_visible()
    page.click(".view")
    assert page.locator(".text").inner_text() == markdown
    page.locator(".text span", has_text="d").last.dblclick()
    page.click(".rewrite")
    expect(page.locator(".text")).to_contain_text("<script>##</script>")
    page.click(".view")
    expect(formatted.locator("pre")).to_have_text("<script>##</script>")


def test_infill_opens_on_the_models_example_and_needs_no_length(profile):
    engine = bidirectional()
    engine.infill_example.extend(["Mia li", "rice."])
    with serve_engines([engine]) as address:
        page = open_page(profile, address)
        page.click("#tab-infill")
        set_fields(page, max_tokens=12, seed=1)
        page.click("#fill")
        expect(page.locator(".text")).to_have_text("Mia likes to eat a lot of rice.")
        expect(page.locator("#fill")).to_be_focused()
        assert "".join(page.locator(".text .written").all_text_contents()) == "kes to eat a lot of "
        expect(page.locator(".note")).to_be_empty()

        page.locator(".text .written", has_text="lot").dblclick()
        page.click(".rewrite")
        expect(page.locator(".stats")).to_contain_text("1 token in 1 forward pass ")
        assert page.inner_text(".text").count("rice.") == 1


def test_infill_has_its_own_model_and_draft(page):
    page.click("#tab-infill")
    expect(page.locator("#infill-model")).to_have_value("base/diffusion")
    page.fill("#before", "left")
    page.fill("#after", "right")
    page.reload()
    page.fill("#gap", "3")
    page.click("#fill")
    expect(page.locator("#filled .text")).to_have_text("left### right")
    open_settings(page)
    page.select_option("#theme", "dark")
    page.click("#tab-chat")
    page.reload()
    assert sent_body(page, "hi")["model"] == "diffusion"


def test_a_block_models_drafts_are_accepted_or_rejected(page):
    open_settings(page)
    expect(page.locator("#mode")).to_be_hidden()
    expect(page.locator("#legend-draft")).to_be_hidden()
    page.select_option("#model", "block")
    expect(page.locator("#legend-draft")).to_be_visible()
    expect(page.locator("#order")).to_be_hidden()
    send(page, "one three")
    text = page.locator(".text")
    expect(text).to_have_text("one three")
    page.locator(".replay input").fill("1")
    assert "".join(text.locator(".drafted").all_text_contents()) == "ne th?e"
    page.locator(".replay input").fill("2")
    expect(text.locator("del")).to_have_text("?e")
    assert "".join(text.locator(".written").all_text_contents()) == "one thr"
    page.select_option("#mode", "causal")
    page.click(".regenerate")
    expect(page.locator(".stats")).to_contain_text("9 tokens in 10 forward passes")
    page.select_option("#mode", "diffusion")
    expect(page.locator("#order")).to_be_visible()
