"""How a question gets typed: in any case, with any punctuation, and among words that say nothing."""

import random
import re

from nanochat.data.world_words import ADJECTIVES, ASIDES, VERBS, made_up_word

# fmt: off
# Words that change nothing about a question
OPENINGS = ("hi,", "hey", "hello!", "ok", "okay,", "so", "and", "now", "well,", "hmm", "please", "thanks.", "cool,",
            "sorry,", "can you tell me", "do you know", "i wonder", "i would like to know", "one more:", "next,",
            "can you", "a question:", "let me ask", "great!", "wait,", "um", "alright", "but")
CLOSINGS = ("please", "again", "now", "exactly", "thanks", "today", "pls", "though", "by the way", "if you know", ":)")
NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven",
                "twelve")
# fmt: on


def as_typed(question: str, rng: random.Random) -> str:
    """The same question, as someone in a hurry might type it."""
    text = question.rstrip("?.!")
    mark = rng.choice([question[len(text) :], question[len(text) :], "", "", "", "?", "??", "!", ".", " ?"])
    text = _respell(text, rng)
    text = _pad(text, rng)
    cases = [text, text.lower(), text.capitalize(), text.title(), text.upper()]
    [cased] = rng.choices(cases, weights=[30, 50, 14, 2, 4])
    return cased + mark


def plain_words(question: str) -> list[str]:
    """Its words and signs, which are the same however it is spelled."""
    text = re.sub(r"\b(what|who|where)s\b", r"\1 is", question.lower().replace("'", ""))
    words = re.findall(r"[a-z]+|\d+|[-+*/]", text)
    return [str(NUMBER_WORDS.index(word)) if word in NUMBER_WORDS else word for word in words]


def _respell(text: str, rng: random.Random) -> str:
    if rng.random() < 0.3:
        text = re.sub(r"\b(What|Who|Where) is\b", r"\1's", text)
    if rng.random() < 0.3:
        text = text.replace("'", "")
    if rng.random() < 0.05 and text[-1:].isalpha():
        text += text[-1] * rng.randint(1, 2)  # as in "hellooo"
    if rng.random() < 0.5:
        text = re.sub(r"(?<=\d) ([-+*/x]) (?=\d)", r"\1", text)
    elif rng.random() < 0.25:
        text = re.sub(r"(?<![\d.])(1[0-2]|\d)(?![\d.])", lambda number: NUMBER_WORDS[int(number[0])], text)
    return text


def _pad(text: str, rng: random.Random) -> str:
    """Add words that say nothing, so that the model learns to look for those that do."""
    words = text.split(" ")
    while rng.random() < 0.25:
        words.insert(rng.randint(0, len(words)), stray_word(rng) + rng.choice(["", "", "", ","]))
    if rng.random() < 0.2:
        words.insert(0, rng.choice(OPENINGS))
    if rng.random() < 0.1:
        words.append(rng.choice(CLOSINGS))
    return " ".join(words)


def stray_word(rng: random.Random) -> str:
    """Never a noun or a name, for those decide whether a question is about the world."""
    return rng.choice([rng.choice(ASIDES), rng.choice(ASIDES), rng.choice(VERBS + ADJECTIVES), made_up_word(rng)])
