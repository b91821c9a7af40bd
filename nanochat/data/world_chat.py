"""Conversations in the demo's world, and questions that none of them asks.

A question is held out together with the wordings that are close to it, however they are typed.
"""

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nanochat.common.files import write_jsonl
from nanochat.data import world, world_arithmetic, world_typing, world_unknown, world_wordings
from nanochat.data.conversation import Message, with_calls

SHORT_SUM_QUESTIONS = ("{a} + {b}", "{a} + {b} = ?", "{a} plus {b}", "How much is {a} + {b}?", "Calculate {a} + {b}.")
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
    "fact": 12,
    "reversed fact": 12,
    "small sum": 8,
    "long reply": 3,
    "second turn": 7,
    "calculator": 15,
    "unknown": 13,
    "story": 2,
    "small talk": 6,
}
CAST_KINDS = ("fact", "reversed fact", "long reply", "second turn")
UNTESTED = ("story", "small talk")  # they have no one right reply, or no question that could be held out
TIDY_SHARE = 0.2  # of the questions in training, which are spelled as in the pretraining text
LOOSE_SHARE = 0.3  # of the questions for a fact, which follow no wording
QUESTIONS_PER_KIND = 96  # at most, for tuning and testing together
VALIDATION_CONVERSATIONS = 1000
REVIEWS_PER_KIND = 96  # among the questions for RL
LATER_TURN_REVIEWS = 192  # of any of those kinds, after other talk
LARGE_SUMS_PER_WORDING = 32  # among those too

WordsByReply = defaultdict[str, list[list[str]]]


class Talk(NamedTuple):
    kind: str  # one of WEIGHTS; "as typed" or "later turn" in a test; or "sum" for RL
    turns: tuple[str, ...]  # question, reply, ...
    held_out: bool

    def messages(self) -> list[Message]:
        roles = itertools.cycle(("user", "assistant"))
        return [{"role": role, "content": text} for role, text in zip(roles, self.turns, strict=False)]

    def as_typed(self, rng: random.Random) -> "Talk":
        turns = list(self.turns)
        turns[::2] = [world_typing.as_typed(question, rng) for question in turns[::2]]
        return self._replace(turns=tuple(turns))


class Question(NamedTuple):
    """About one of the cast."""

    wording: str
    name: str
    topic: str  # or "" for all of them
    reply: str
    held_out: bool

    @property
    def text(self) -> str:
        return self.fill(self.wording)

    def fill(self, wording: str, other: str = "") -> str:
        value = world.TOPICS[self.topic].values[world.CAST.index(self.name)] if self.topic else ""
        return wording.format(name=self.name, value=value, other=other)

    def reworded(self, rng: random.Random) -> str:
        other = rng.choice(world.TOPICS[self.topic].values) if self.topic else ""
        return self.fill(world_wordings.reword(self.wording, rng), other)


@functools.cache
def _cast_questions(kind: str, held_out: bool) -> list[Question]:
    """Those held out pair a known wording with a known fact."""
    by_kind: dict[str, list[Question]] = {each: [] for each in CAST_KINDS}
    for line in world.lines():
        if line.kind == "question":
            question = Question(line.wording, line.name, line.topic, line.answer, line.held_out)
            by_kind["fact" if line.name in line.text else "reversed fact"].append(question)
    for name in world.CAST:
        by_kind["long reply"] += _portraits(name)
        by_kind["second turn"] += _follow_ups(name)
    return [question for question in by_kind[kind] if question.held_out == held_out]


def _fact(name: str, label: str) -> str:
    """In the wording that replies use."""
    topic = world.TOPICS[label]
    return topic.forward[0].format(name=name, value=topic.values[world.CAST.index(name)])


def _portrait(name: str) -> str:
    return " ".join(_fact(name, label) for label in world.TOPICS)


def _portraits(name: str) -> Iterator[Question]:
    held_out = world.CAST.index(name) % len(world.PORTRAITS)
    for index, wording in enumerate(world.PORTRAITS):
        yield Question(wording, name, "", _portrait(name), index == held_out)


def _follow_ups(name: str) -> Iterator[Question]:
    """They do not name the person, who was just spoken of."""
    for topic_index, (label, wordings) in enumerate(world.FOLLOW_UPS.items()):
        held_out = (world.CAST.index(name) + topic_index) % len(wordings)
        for index, wording in enumerate(wordings):
            yield Question(wording, name, label, _fact(name, label), index == held_out)


@functools.cache
def _openers(name: str, topic: str) -> list[Question]:
    """The taught questions about this person that a follow-up on this topic can come after."""
    kinds = ("fact", "reversed fact", "long reply")
    taught = [question for kind in kinds for question in _cast_questions(kind, held_out=False)]
    return [question for question in taught if question.name == name and question.topic != topic]


@functools.cache
def _small_sums(held_out: bool) -> list[tuple[str, str]]:
    """Each is a question and its reply."""
    lines = [line for line in world.lines() if line.kind == "sum question" and line.held_out == held_out]
    return [(line.text, line.answer) for line in lines]


@functools.cache
def _taught_plots() -> list[world.Plot]:
    return [plot for plot in world.plots() if not plot.held_out]


# Training


def _draw_turns(kind: str, rng: random.Random) -> tuple[str, ...]:
    """Of one talk that is not held out."""
    if kind == "calculator":
        return world_arithmetic.draw(rng, held_out=False)
    if kind == "unknown":
        return world_unknown.draw(rng, held_out=False), world_unknown.REPLY
    if kind == "small sum":
        return _draw_small_sum(rng)
    if kind == "story":
        return _draw_story(rng)
    if kind == "small talk":
        remarks = [(remark, reply) for reply, remarks in world_wordings.SMALL_TALK.items() for remark in remarks]
        return rng.choice(remarks)
    if kind == "second turn":
        return _draw_two_turns(rng)
    question = rng.choice(_cast_questions(kind, held_out=False))
    if kind == "fact" and rng.random() < LOOSE_SHARE:
        return question.fill(world_wordings.loose_question(question.topic, rng)), question.reply
    if kind == "reversed fact" and rng.random() < LOOSE_SHARE:
        return question.fill(world_wordings.loose_who_question(rng)), question.reply
    return question.reworded(rng), question.reply


def _draw_small_sum(rng: random.Random) -> tuple[str, str]:
    a, b = rng.choices(world.DIGITS, k=2)
    if rng.random() < 0.6 and _split_of_sum(a, b) == "train":  # RL is tested on short wordings of the other sums
        return rng.choice(SHORT_SUM_QUESTIONS).format(a=a, b=b), f"{a} + {b} = {a + b}."
    return rng.choice(_small_sums(held_out=False))


def _draw_story(rng: random.Random) -> tuple[str, str]:
    plot = rng.choice(_taught_plots())
    if rng.random() < 0.2:
        return rng.choice(world_wordings.ANY_STORY), plot.tell()
    wording = world_wordings.reword(rng.choice(world.STORY_REQUESTS), rng)
    return wording.format(name=plot.hero), plot.tell()


def _draw_two_turns(rng: random.Random) -> tuple[str, ...]:
    """The second question keeps the first one's person, or its topic."""
    if rng.random() < 0.2:
        opener = rng.choice(_cast_questions("fact", held_out=False) + _cast_questions("long reply", held_out=False))
        name = rng.choice(world.CAST)
        question = rng.choice(world_wordings.SAME_TOPIC).format(name=name)
        reply = _fact(name, opener.topic) if opener.topic else _portrait(name)
        return opener.reworded(rng), opener.reply, question, reply
    follow_up = rng.choice(_cast_questions("second turn", held_out=False))
    opener = rng.choice(_openers(follow_up.name, follow_up.topic))
    question = follow_up.reworded(rng)
    if rng.random() < LOOSE_SHARE:
        question = world_wordings.loose_question(follow_up.topic, rng).format(name=rng.choice(world_wordings.PRONOUNS))
    return opener.reworded(rng), opener.reply, question, follow_up.reply


def _draw_talk(kind: str, rng: random.Random) -> Talk:
    while True:
        talk = Talk(kind, _draw_turns(kind, rng), held_out=False)
        if rng.random() >= TIDY_SHARE:
            talk = talk.as_typed(rng)
        if not any(map(_is_given_away, talk.turns[::2], talk.turns[1::2])):
            return talk


def _is_given_away(question: str, reply: str) -> bool:
    """Added words can make a held-out question by chance: "Can you tell me what about Zoe" holds one."""
    held_out, close = _held_out_wordings()
    words = world_typing.plain_words(question)
    return words in close[reply] or any(_has_in_order(words, each) for each in held_out[reply])


def _has_in_order(words: list[str], wanted: list[str]) -> bool:
    rest = iter(words)
    return all(word in rest for word in wanted)  # each search goes on from the last find


@functools.cache
def _held_out_wordings() -> tuple[WordsByReply, WordsByReply]:
    """The held-out questions that training knows the replies to, and the wordings that are close to them."""
    held_out: WordsByReply = defaultdict(list)
    close: WordsByReply = defaultdict(list)
    for text, reply in _small_sums(held_out=True):
        held_out[reply].append(world_typing.plain_words(text))
    for kind in CAST_KINDS:
        for question in _cast_questions(kind, held_out=True):
            held_out[question.reply].append(world_typing.plain_words(question.text))
            for wording in world_wordings.close_to(question.wording):
                close[question.reply].append(world_typing.plain_words(question.fill(wording)))
    return held_out, close


def _draw_talks(count: int, rng: random.Random) -> list[Talk]:
    return [_draw_talk(kind, rng) for kind in rng.choices(list(WEIGHTS), weights=list(WEIGHTS.values()), k=count)]


def conversations(count: int, seed: int) -> Iterator[list[Message]]:
    """For fine-tuning. Some join several talks, so that the model learns to answer the last question."""
    rng = random.Random(seed)
    for _ in range(count):
        [n_talks] = rng.choices([1, 2, 3], weights=[6, 2, 2])
        yield [with_calls(message) for talk in _draw_talks(n_talks, rng) for message in talk.messages()]


# Testing


def _held_out_talks(rng: random.Random) -> dict[str, list[Talk]]:
    """By kind, in tidy spelling. No question comes twice."""
    turns: dict[str, list[tuple[str, ...]]] = {"small sum": list(_small_sums(held_out=True)), "second turn": []}
    for kind in ("fact", "reversed fact", "long reply"):
        turns[kind] = [(question.text, question.reply) for question in _cast_questions(kind, held_out=True)]
    for follow_up in _cast_questions("second turn", held_out=True):
        opener = rng.choice(_openers(follow_up.name, follow_up.topic))
        turns["second turn"].append((opener.text, opener.reply, follow_up.text, follow_up.reply))
    n_draws = 2 * QUESTIONS_PER_KIND  # enough, although some are the same
    turns["calculator"] = [world_arithmetic.draw(rng, held_out=True) for _ in range(n_draws)]
    turns["unknown"] = [(world_unknown.draw(rng, held_out=True), world_unknown.REPLY) for _ in range(n_draws)]
    return {kind: [Talk(kind, each, held_out=True) for each in dict.fromkeys(turns[kind])] for kind in sorted(turns)}


def _harder(talks: list[Talk], rng: random.Random) -> list[Talk]:
    """Some of these questions again: as people type them, and after other talk."""
    count = len(talks) // 4
    harder = [talk.as_typed(rng)._replace(kind="as typed") for talk in rng.sample(talks, count)]
    for talk in rng.sample(talks, count):
        [earlier] = _draw_talks(1, rng)
        harder.append(Talk("later turn", earlier.turns + talk.turns, held_out=True))
    return harder


def questions(seed: int) -> tuple[list[Talk], list[Talk]]:
    """Held-out questions: a quarter to choose settings on, and the others to report."""
    rng = random.Random(f"questions {seed}")  # not the draws of the conversations with this seed
    tuning = []
    test = []
    for of_one_kind in _held_out_talks(rng).values():
        rng.shuffle(of_one_kind)
        chosen = of_one_kind[:QUESTIONS_PER_KIND]
        n_tuning = len(chosen) // 4
        tuning += chosen[:n_tuning]
        test += chosen[n_tuning:]
    return tuning + _harder(tuning, rng), test + _harder(test, rng)


# RL


def sums() -> dict[str, list[Talk]]:
    """For RL, by split: one-digit sums. Fine-tuning has two of these wordings, and only for the sums to train on."""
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
    that starts to go wrong is corrected. Large sums in the new wordings keep it from doing those by heart too.
    """
    rng = random.Random(seed)
    chosen = sums()["train"]
    tested_kinds = [kind for kind in WEIGHTS if kind not in UNTESTED]
    for kind in tested_kinds:
        chosen += [_draw_talk(kind, rng) for _ in range(REVIEWS_PER_KIND)]
    for _ in range(LATER_TURN_REVIEWS):
        [earlier] = _draw_talks(1, rng)
        talk = _draw_talk(rng.choice(tested_kinds), rng)
        chosen.append(Talk("later turn", earlier.turns + talk.turns, held_out=False))
    for wording in NEW_SUM_QUESTIONS * LARGE_SUMS_PER_WORDING:
        chosen.append(Talk("calculator", world_arithmetic.draw_sum(wording, rng), held_out=False))
    rng.shuffle(chosen)
    return chosen


def _write_conversations(path: Path, count: int, seed: int) -> None:
    write_jsonl(path, ({"messages": messages} for messages in conversations(count, seed)))


def write_validation(path: Path, seed: int) -> None:
    _write_conversations(path, VALIDATION_CONVERSATIONS, seed + 1)


def write_files(folder: Path, count: int, seed: int) -> None:
    """`count` conversations to fine-tune on, some to validate on, the held-out questions, and the questions for RL."""
    _write_conversations(folder / "train.jsonl", count, seed)
    write_validation(folder / "val.jsonl", seed)
    tuning, test = questions(seed)
    write_jsonl(folder / "tuning.jsonl", ({"kind": talk.kind, "messages": talk.messages()} for talk in tuning))
    write_jsonl(folder / "test.jsonl", ({"kind": talk.kind, "messages": talk.messages()} for talk in test))
    write_jsonl(folder / "rl_train.jsonl", ({"messages": talk.messages()} for talk in rl_questions(seed)))
    for split, of_split in sums().items():
        write_jsonl(folder / f"sums_{split}.jsonl", ({"messages": talk.messages()} for talk in of_split))
