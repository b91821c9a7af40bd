"""Conversations in the demo's world, and questions that none of them asks."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nanochat.common.files import write_jsonl
from nanochat.data import world
from nanochat.data.conversation import Message, with_calls

OPERANDS = range(20, 100)  # for the calculator
SIGNS = {"+": "plus", "-": "minus", "*": "times"}
CALCULATIONS = ("What is {a} {sign} {b}?", "What is {a} {word} {b}?", "Work out {a} {word} {b}.")
NEW_SUM_QUESTIONS = (
    "Work out {a} plus {b}.",
    "Work out {a} + {b}.",
    "{a} plus {b}?",
    "{a} + {b}?",
    "Add {a} and {b}.",
    "Tell me the sum of {a} and {b}.",
    "Tell me {a} plus {b}.",
    "The sum of {a} and {b}?",
)
# How often each kind of talk is drawn for a conversation.
WEIGHTS = {
    "fact": 3,
    "reversed fact": 3,
    "small sum": 4,
    "long reply": 2,
    "second turn": 4,
    "calculator": 5,
    "story": 2,
    "greeting": 1,
}
QUESTIONS_PER_KIND = 96  # at most, for tuning and testing together
VALIDATION_CONVERSATIONS = 1000
REVIEWS_PER_KIND = 96  # among the questions for RL


class Talk(NamedTuple):
    kind: str  # one of WEIGHTS, or "sum" for RL
    turns: tuple[str, ...]  # question, reply, ...
    held_out: bool

    def messages(self) -> list[Message]:
        roles = itertools.cycle(("user", "assistant"))
        return [{"role": role, "content": text} for role, text in zip(roles, self.turns, strict=False)]


def talks() -> Iterator[Talk]:
    """All that have one right reply. Those held out pair a known wording with a known fact, or have new operands."""
    lines = list(world.lines())
    yield from _single_questions(lines)
    for person in range(len(world.CAST)):
        yield from _portraits(person)
        yield from _follow_ups(person, lines)
    yield from _calculations()


def _single_questions(lines: list[world.Line]) -> Iterator[Talk]:
    for line in lines:
        if line.kind == "sum question":
            yield Talk("small sum", (line.text, line.answer), line.held_out)
        elif line.kind == "question":
            kind = "fact" if line.name in line.text else "reversed fact"
            yield Talk(kind, (line.text, line.answer), line.held_out)


def _fact(person: int, label: str) -> str:
    """In the wording that replies use."""
    topic = world.TOPICS[label]
    return topic.forward[0].format(name=world.CAST[person], value=topic.values[person])


def _portraits(person: int) -> Iterator[Talk]:
    reply = " ".join(_fact(person, label) for label in world.TOPICS)
    held_out = person % len(world.PORTRAITS)
    for index, wording in enumerate(world.PORTRAITS):
        yield Talk("long reply", (wording.format(name=world.CAST[person]), reply), index == held_out)


def _follow_ups(person: int, lines: list[world.Line]) -> Iterator[Talk]:
    """A question about someone, and then one on another topic that does not name them."""
    name = world.CAST[person]
    openers = [line for line in lines if line.kind == "question" and line.name == name and not line.held_out]
    for topic_index, (label, wordings) in enumerate(world.FOLLOW_UPS.items()):
        reply = _fact(person, label)
        held_out = (person + topic_index) % len(wordings)
        for index, wording in enumerate(wordings):
            for opener in openers:
                if opener.topic != label:
                    yield Talk("second turn", (opener.text, opener.answer, wording, reply), index == held_out)


def _calculations() -> Iterator[Talk]:
    for a, b in itertools.product(OPERANDS, OPERANDS):
        results = {"+": a + b, "-": a - b, "*": a * b}
        held_out = (a + 3 * b) % 10 == 0
        for sign, word in SIGNS.items():
            reply = f"<<{a}{sign}{b}={results[sign]}>> That makes {results[sign]}."
            for wording in CALCULATIONS:
                yield Talk("calculator", (wording.format(a=a, b=b, sign=sign, word=word), reply), held_out)


def _taught_talks() -> dict[str, list[Talk]]:
    """By kind: those that have one right reply, and are not held out."""
    by_kind: dict[str, list[Talk]] = {}
    for talk in talks():
        if not talk.held_out:
            by_kind.setdefault(talk.kind, []).append(talk)
    return by_kind


def _training_talks(rng: random.Random) -> dict[str, list[Talk]]:
    """By kind: the talks that are not held out, and the stories and greetings, which no test asks for."""
    by_kind = _taught_talks()
    by_kind["story"] = []
    for plot in world.plots():
        if not plot.held_out:
            request = rng.choice(world.STORY_REQUESTS).format(name=plot.hero)
            by_kind["story"].append(Talk("story", (request, plot.tell()), held_out=False))
    by_kind["greeting"] = [Talk("greeting", turns, held_out=False) for turns in world.GREETINGS]
    return by_kind


def conversations(count: int, seed: int) -> Iterator[list[Message]]:
    """For fine-tuning. Some join several talks, so that the model learns to answer the last question."""
    rng = random.Random(seed)
    by_kind = _training_talks(rng)
    for _ in range(count):
        [n_talks] = rng.choices([1, 2, 3], weights=[7, 2, 1])
        messages = []
        for kind in rng.choices(list(WEIGHTS), weights=list(WEIGHTS.values()), k=n_talks):
            messages += rng.choice(by_kind[kind]).messages()
        yield [with_calls(message) for message in messages]


def questions(seed: int) -> tuple[list[Talk], list[Talk]]:
    """Held-out questions: a quarter to choose settings on, and the others to report."""
    rng = random.Random(seed)
    tuning = []
    test = []
    held_out = sorted(talk for talk in talks() if talk.held_out)
    for _, group in itertools.groupby(held_out, key=lambda talk: talk.kind):
        of_one_kind = list(group)
        rng.shuffle(of_one_kind)
        # Talks that end with the same question and reply count as one.
        by_ending = {talk.turns[-2:]: talk for talk in of_one_kind}
        chosen = list(by_ending.values())[:QUESTIONS_PER_KIND]
        n_tuning = len(chosen) // 4
        tuning += chosen[:n_tuning]
        test += chosen[n_tuning:]
    return tuning, test


def sums() -> dict[str, list[Talk]]:
    """For RL, by split: one-digit sums, in wordings that fine-tuning has only for the calculator or not at all."""
    splits: dict[str, list[Talk]] = {"train": [], "tuning": [], "test": []}
    for a, b in itertools.product(world.DIGITS, world.DIGITS):
        split = _split_of_sum(a, b)
        for wording in NEW_SUM_QUESTIONS:
            turns = (wording.format(a=a, b=b), f"{a} + {b} = {a + b}.")
            splits[split].append(Talk("sum", turns, held_out=split != "train"))
    return splits


def _split_of_sum(a: int, b: int) -> str:
    """By the operands, so that all wordings of a sum are on one side."""
    digit = (a + 3 * b + a * b) % 10
    if digit in (0, 5, 8):
        return "test"
    return "tuning" if digit == 3 else "train"


def rl_questions(seed: int) -> list[Talk]:
    """The new sums, shuffled among questions of every kind that fine-tuning taught.

    RL on the sums alone teaches the model to answer every question like a sum. With the others among them, a reply
    that starts to go wrong is corrected.
    """
    rng = random.Random(seed)
    chosen = sums()["train"]
    for of_one_kind in _taught_talks().values():
        chosen += rng.choices(of_one_kind, k=REVIEWS_PER_KIND)
    rng.shuffle(chosen)
    return chosen


def count_rl_questions() -> int:
    """Without making the tens of thousands of talks that they are drawn from."""
    reviewed_kinds = WEIGHTS.keys() - {"story", "greeting"}  # which have no one right reply
    return len(sums()["train"]) + REVIEWS_PER_KIND * len(reviewed_kinds)


def write_files(folder: Path, count: int, seed: int) -> None:
    """`count` conversations to fine-tune on, some to validate on, the held-out questions, and the questions for RL."""
    train = conversations(count, seed)
    val = conversations(VALIDATION_CONVERSATIONS, seed + 1)
    write_jsonl(folder / "train.jsonl", ({"messages": messages} for messages in train))
    write_jsonl(folder / "val.jsonl", ({"messages": messages} for messages in val))
    tuning, test = questions(seed)
    write_jsonl(folder / "tuning.jsonl", ({"kind": talk.kind, "messages": talk.messages()} for talk in tuning))
    write_jsonl(folder / "test.jsonl", ({"kind": talk.kind, "messages": talk.messages()} for talk in test))
    write_jsonl(folder / "rl_train.jsonl", ({"messages": talk.messages()} for talk in rl_questions(seed)))
    for split, of_split in sums().items():
        write_jsonl(folder / f"sums_{split}.jsonl", ({"messages": talk.messages()} for talk in of_split))
