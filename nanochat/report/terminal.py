"""Show a text as it is written: redrawn in place on a terminal, or as plain committed text into a pipe."""

import re
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from rich.cells import chop_cells
from rich.console import Console
from rich.live import Live
from rich.text import Text

from nanochat.engine import CommittedText, Engine
from nanochat.inference.sequence import GenerationRequest, Update
from nanochat.infill import filling
from nanochat.infill.gap import Gap

MASK_SIGN = "░░"
FRAME_SECONDS = 0.03  # a tiny model would otherwise finish before anything is seen
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # Unicode's category Cc


class TimedUpdate(NamedTuple):
    update: Update
    seconds: float  # spent decoding so far, without the time that showing the text took


def show(engine: Engine, request: GenerationRequest, lead: str = "") -> list[TimedUpdate]:
    """Decode the request, and print `lead`, its text, and any text that follows it. Returns all the updates."""
    if sys.stdout.isatty():
        return _animate(engine, request, lead)
    return _print_committed(engine, request, lead)


def wrap(text: str, columns: int) -> list[str]:
    """The lines that the text takes on screen. Control characters are shown as signs, never obeyed."""
    lines = []
    for paragraph in text.expandtabs(4).split("\n"):
        printable = CONTROL_CHARACTER.sub("�", paragraph)
        lines += chop_cells(printable, columns) or [""]
    return lines


def timed_updates(engine: Engine, request: GenerationRequest) -> Iterator[TimedUpdate]:
    seconds = 0.0
    started = time.perf_counter()
    for update in filling.decode(engine, request):
        seconds += time.perf_counter() - started
        yield TimedUpdate(update, seconds)
        started = time.perf_counter()


def _text_after(request: GenerationRequest) -> str:
    return request.after if isinstance(request, Gap) else ""


def _print_committed(engine: Engine, request: GenerationRequest, lead: str) -> list[TimedUpdate]:
    text = CommittedText(engine, replace(request, template=None))  # so that the text between the gaps is printed too
    print(lead, end="")
    history = []
    for timed in timed_updates(engine, request):
        history.append(timed)
        print(text.take(timed.update), end="", flush=True)
    print(_text_after(request), flush=True)
    return history


def _animate(engine: Engine, request: GenerationRequest, lead: str) -> list[TimedUpdate]:
    """Draw the whole text, masks included, after every pass."""
    console = Console(force_terminal=True)
    last_drawn = time.perf_counter()
    history = []
    with Live(console=console, auto_refresh=False) as live:
        for timed in timed_updates(engine, request):
            history.append(timed)
            update = timed.update
            text = lead + engine.text(update.tokens, MASK_SIGN) + _text_after(request)
            lines = wrap(text, max(1, console.width - 1))
            if update.finish:
                live.update(_as_text(lines))  # Live draws this on its way out, however tall it is
                continue
            # The cursor cannot go back past the top of the screen, so only the tail is shown until the end.
            n_visible = max(1, console.height - 1)
            live.update(_as_text(lines[-n_visible:]), refresh=True)
            if update.committed < len(update.tokens):
                time.sleep(max(0.0, last_drawn + FRAME_SECONDS - time.perf_counter()))
            last_drawn = time.perf_counter()
    return history


def _as_text(lines: list[str]) -> Text:
    """Rich would look for markup and emoji codes in a str. It leaves a Text as it is."""
    return Text("\n".join(lines), no_wrap=True)
