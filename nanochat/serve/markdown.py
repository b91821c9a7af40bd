"""A reply's Markdown as HTML that is safe to put in the page: it runs nothing, and loads nothing from elsewhere."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph
from markdown_it.rules_inline import StateInline

SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
# What a model means as arithmetic, and Markdown would take for emphasis. A * between two spaces is safe as it is.
ARITHMETIC = re.compile(
    r"<<[^<>\n]{1,500}>>"  # a calculator call
    r"|(?<=[A-Za-z0-9)])\*(?=[A-Za-z0-9(])"  # 7*8*2
    r"|(?<=[A-Za-z0-9)])\*\*(?=[0-9(])"  # x**2 + y**2
)
# An answer on its own line, which Markdown would take for an empty list item or a heading: "56." or "#### 56".
ANSWER_LINE = re.compile(r"(\d+\.|#### -?[\d,.]+) *")
MAX_NESTING = 20  # as in the CommonMark preset. The time for a text of nothing but [ grows with it.
PLAIN_TOKENS = {"paragraph_open", "paragraph_close", "inline", "text", "softbreak"}


def _arithmetic(state: StateInline, silent: bool) -> bool:
    """A rule in markdown-it's form: it takes what it knows at the current position, and returns whether it did."""
    match = ARITHMETIC.match(state.src, state.pos, state.posMax)
    if not match:
        return False
    if not silent:
        state.pending += match.group()
    state.pos = match.end()
    return True


def _answer_line(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    start = state.bMarks[line] + state.tShift[line]
    is_answer = ANSWER_LINE.fullmatch(state.src, start, state.eMarks[line]) is not None
    return is_answer and paragraph(state, line, end_line, silent)


class ReplyParser(MarkdownIt):
    """CommonMark with tables and strikethrough, in which HTML is text and a line break is kept."""

    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True, "maxNesting": MAX_NESTING})
        # An image would be loaded from elsewhere, so it becomes a link. The other two would hide what the model wrote.
        self.disable(["image", "entity", "reference"])
        self.inline.ruler.before("emphasis", "arithmetic", _arithmetic)
        self.block.ruler.before("list", "answer_line", _answer_line)

    def validateLink(self, url: str) -> bool:
        """Any other link stays text."""
        return SAFE_LINK.match(url) is not None


def render(text: str) -> str | None:
    """None if the text has no formatting. The page then goes on showing its tokens, with their tints."""
    parser = ReplyParser()  # one for each call, since a parser may not be set up by two threads at once
    blocks = parser.parse(text)
    tokens = blocks + [child for block in blocks for child in block.children or []]
    if all(token.type in PLAIN_TOKENS for token in tokens):
        return None
    for token in tokens:
        if token.type == "link_open":
            token.attrs.update(target="_blank", rel="noopener noreferrer")
        if "style" in token.attrs:  # a table cell's "text-align:right". The page's policy allows no inline style.
            token.attrs = {"align": str(token.attrs["style"]).removeprefix("text-align:")}
    return parser.renderer.render(blocks, parser.options, {})
