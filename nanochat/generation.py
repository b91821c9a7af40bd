"""What the Python API returns when it is asked for details: a text with its tokens, and how it was decoded."""

from dataclasses import dataclass
from pathlib import Path

from nanochat import arguments
from nanochat.common.errors import UserError, explain
from nanochat.engine import Engine
from nanochat.lists import Response
from nanochat.report import unmasking

MASK_SIGN = "░"


class Trace:
    """A decoding, pass by pass. A notebook shows it as a picture."""

    def __init__(self, engine: Engine, response: Response, before: str, after: str):
        """`before` and `after` are the given texts that the picture shows around the response."""
        self._engine = engine
        self._response = response
        self._before = before
        self._after = after

    @property
    def texts(self) -> list[str]:
        """The new text before the first pass and after each, with ░ for a mask."""
        return [self._engine.text(update.tokens, MASK_SIGN) for update in self._response.updates()]

    @property
    def written_in(self) -> list[int]:
        """For each of the text's tokens, the last pass that wrote it."""
        passes = {event.position: update.passes for update in self._response.updates() for event in update.events}
        return [passes[position] for position in range(len(self._response.tokens))]

    def save(self, path: str | Path) -> None:
        """Write the picture as an .svg, or the whole decoding as an animated .gif."""
        file = Path(arguments.path("path", path))
        if file.suffix.lower() not in unmasking.SUFFIXES:
            arguments.refuse("path", file.name, "a file that ends in .svg or .gif")
        try:
            unmasking.write_figure(file, self._engine, self._before, [self._part()])
        except OSError as error:
            raise UserError(explain(error)) from error

    def _part(self) -> unmasking.Part:
        return unmasking.Part(self._response.request, list(self._response.updates()), self._after)

    def _repr_svg_(self) -> str:
        """Jupyter calls this."""
        return unmasking.svg_figure(self._engine, self._before, [self._part()])

    def __deepcopy__(self, memo: object) -> "Trace":
        """It never changes. `dataclasses.asdict`, and so pandas, would otherwise copy the model with each output."""
        return self

    def __repr__(self) -> str:
        return f"<Trace of {self._response.passes} passes>"


@dataclass(frozen=True)
class Generation:
    """One output."""

    text: str
    token_ids: list[int]  # without the end token. If a stop text ended the output, they go on to the end of that.
    # For each token, by the network at the pass that wrote it, before temperature and top-k. None if the model did not
    # draw it. docs/python.md says what each objective's are conditioned on.
    log_probs: list[float | None]
    finish_reason: str  # "stop" or "length"
    forward_passes: int
    seed: int  # with which the prompt alone gives this output
    dropped_messages: int  # how many of a conversation's oldest did not fit the context
    trace: Trace

    @classmethod
    def of(
        cls, engine: Engine, response: Response, before: str = "", after: str = "", dropped: int = 0
    ) -> "Generation":
        last_events = {event.position: event for update in response.updates() for event in update.events}
        events = [last_events[position] for position in range(len(response.tokens))]
        assert response.committed.finish
        return cls(
            text=response.text,
            token_ids=response.tokens,
            log_probs=[event.log_probs.drawn if event.log_probs else None for event in events],
            finish_reason=response.committed.finish,
            forward_passes=response.passes,
            seed=response.request.sampling.seed,
            dropped_messages=dropped,
            trace=Trace(engine, response, before, after),
        )
