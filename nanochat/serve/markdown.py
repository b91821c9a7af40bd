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
# Length alone does not bound the work: short rows under a wide table's header are padded, to millions of cells.
MAX_STEPS = 10_000  # each is a try of the rules, or a parsed token. Ordinary Markdown takes one for 8 characters.
PLAIN_TOKENS = {"paragraph_open", "paragraph_close", "inline", "text", "softbreak"}


class TooIntricate(Exception):
    """The text takes more than MAX_STEPS to parse."""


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
        # The count goes before every other rule. With `alt`, it is also tried at each line inside a block.
        self.n_tries = 0
        self.inline.ruler.before("text", "count", self._count_step)
        self.block.ruler.before("table", "count", self._count_step, {"alt": ["paragraph", "blockquote", "list"]})

    def _count_step(self, state: StateBlock | StateInline, *_: object) -> bool:
        """A rule that never takes anything."""
        self.n_tries += 1
        if self.n_tries + len(state.tokens) > MAX_STEPS:
            raise TooIntricate
        return False

    def validateLink(self, url: str) -> bool:
        """Any other link stays text."""
        return SAFE_LINK.match(url) is not None


def render(text: str) -> str | None:
    """None if the text has no formatting, or too much. The page then goes on showing its tokens, with their tints."""
    parser = ReplyParser()  # one for each call, since it counts its steps
    try:
        blocks = parser.parse(text)
    except TooIntricate:
        return None
    if any(block.level >= MAX_NESTING - 1 for block in blocks):
        return None  # markdown-it drops what lies deeper, and may drop all that follows
    tokens = blocks + [child for block in blocks for child in block.children or []]
    if all(token.type in PLAIN_TOKENS for token in tokens):
        return None
    for token in tokens:
        if token.type == "link_open":
            token.attrs.update(target="_blank", rel="noopener noreferrer")
        if "style" in token.attrs:  # a table cell's "text-align:right". The page's policy allows no inline style.
            token.attrs = {"align": str(token.attrs["style"]).removeprefix("text-align:")}
    return parser.renderer.render(blocks, parser.options, {})
