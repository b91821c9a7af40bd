"""What the event loop and a worker's thread hand each other: sequences one way, and frames the other."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from nanochat.inference.sequence import GenerationRequest, Update


class Frame(NamedTuple):
    """What a worker reports of a sequence, before its first pass and after one or more."""

    update: Update  # whose `row` is the sequence's index in its request
    seconds: float  # of the passes that it has been in. The queue and the turns of others do not count.
    worker: int


@dataclass(eq=False)
class ServedSequence:
    """One text of an HTTP request, which has several if it gives a list of prompts or asks for several choices."""

    model_name: str
    request: GenerationRequest
    index: int
    owner: object  # stands for its HTTP request
    n_siblings: int  # the sequences of that request, itself included
    every_pass: bool  # whether each pass is to have a frame of its own
    deliver: Callable[[list[Frame] | Exception], None]  # to the event loop, from any thread
    is_stopped: bool = False  # set once nobody waits for it, as a rule by the event loop

    # These belong to the worker's thread.
    seconds: float = 0.0
    n_committed: int = 0  # as of its last frame
    unsent: list[tuple[Update, float]] = field(default_factory=list)  # each with its `seconds`
    error: Exception | None = None
    is_done: bool = False

    def report(self, update: Update) -> None:
        self.unsent.append((update, self.seconds))
        self.is_done = update.finish is not None

    def fail(self, error: Exception) -> None:
        # The traceback's variables hold the failed pass's tensors, whose memory the next pass may need.
        traceback.clear_frames(error.__traceback__)
        self.error = error
        self.is_done = True

    def take_frames(self, worker: int) -> list[Frame]:
        """Unless it wants every pass, the unsent updates become one frame: the last, with the events of all."""
        frames = [Frame(update._replace(row=self.index), seconds, worker) for update, seconds in self.unsent]
        self.unsent = []
        if self.every_pass or len(frames) < 2:
            return frames
        events = [event for frame in frames for event in frame.update.events]
        last = frames[-1]
        return [last._replace(update=last.update._replace(events=events))]
