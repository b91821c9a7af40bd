"""A reply's Markdown."""

import pytest

from nanochat.serve.markdown import render


@pytest.mark.parametrize(
    "text",
    [
        "Two lines\nof text.\n\nAnd more.",
        "7 * 8 * 2 is 112, and so is 7*8*2, or (3+4)*8*(1+1).",
        "x**2 + y**2 and a*b*c",
        "It is <<7*8=56>>56, or << 7 *8* 1=56>>56.",
        "<<'a_b_*c*'.count('_')=2>>",
        "56.",
        "So it is 56.\n#### 56",
        "<script>alert(1)</script> <b>b</b> &amp; <!-- c -->",
        "[1]: a note",
        "[a](javascript:alert(1)) [b](JaVaScRiPt:x) [c](data:text/html,x) [d](/stats) [e](//host) <javascript:x>",
    ],
)
def test_what_is_not_formatting_is_left_as_it_was_written(text):
    assert render(text) is None


def test_html_and_sums_stay_text_beside_formatting():
    assert render("**So** <i>x</i> &lt; 7*8*2 = <<7*8*2=112>>") == (
        "<p><strong>So</strong> &lt;i&gt;x&lt;/i&gt; &amp;lt; 7*8*2 = &lt;&lt;7*8*2=112&gt;&gt;</p>\n"
    )
    assert render('```"><b>\n<b>\n```') == '<pre><code class="language-&quot;&gt;&lt;b&gt;">&lt;b&gt;\n</code></pre>\n'


def test_an_image_is_only_a_link():
    link = '<a href="https://example.org/a.png" target="_blank" rel="noopener noreferrer">a</a>'
    assert render("![a](https://example.org/a.png)") == f"<p>!{link}</p>\n"


def test_headings_lists_and_tables():
    html = render("#### Title\n1. *one*\n2. **2**\n\n|a|\n|-:|\n|b|")
    for part in ("<h4>Title</h4>", "<li><em>one</em></li>", "<li><strong>2</strong></li>", '<td align="right">b</td>'):
        assert part in html


@pytest.mark.parametrize(
    "text",
    [
        "[" * 31_000,
        "|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 300,  # 60,000 cells
        ">" * 15 + "a\n" + "b\n" * 1000,  # each level looks at each line
        "1. " * 10 + "a\n\nThe answer.",
    ],
    ids=["brackets", "padded table", "lazy quote", "deep list"],
)
def test_a_text_that_would_be_slow_or_lose_words_is_not_formatted(text):
    assert render(f"# Title\n\n{text}") is None


def test_a_long_reply_is_formatted():
    section = "## Title\n\nSome **bold** words, and `code`.\n\n- one\n- two\n\n|a|b|\n|-|-|\n|1|2|\n\n"
    assert render(section * 100).count("<table>") == 100
