"""What the demo's models cannot know: strangers, general knowledge, code, gibberish and long texts."""

import random
import string

from nanochat.data import world, world_wordings
from nanochat.data.world_words import ADJECTIVES, LINKS, NAMES, NOUNS, VERBS, made_up_word

REPLY = "Sorry, I only know about Mia, her friends and sums."
HELD_OUT_EVERY = 6  # of the names and of the nouns

# fmt: off
# Each has a {stranger} or a {noun}, and those decide whether it is held out.
QUESTIONS = (
    "What is {noun}?", "What is a {noun}?", "What is the {noun} of {stranger}?", "What is the {adjective} {noun}?",
    "What is the {noun} in {town}?", "What is the {noun} like?", "Who is the {noun} of {stranger}?",
    "Who was {stranger}?", "Who {verb}s the {noun}?", "Who won the {noun} in {number}?", "Where is the {noun}?",
    "Why is the {noun} {adjective}?", "Why do {noun}s {verb}?", "When did {stranger} {verb} the {noun}?",
    "How do I {verb} a {noun}?", "How does a {noun} work?", "How many {noun}s are in a {noun}?", "What {noun} is it?",
    "How {adjective} is the {noun}?", "Is {stranger} {adjective}?", "Do you like {noun}s?", "Can you {verb} a {noun}?",
    "Explain {adjective} {noun}.", "Tell me a {noun}.", "Tell me about the {noun}.", "Write a {noun} about {noun}s.",
    "Write a {stranger} {noun} to {verb} a {noun}.", "Give me {number} {adjective} {noun}s.", "{verb} my {noun}",
    "I {verb} a {adjective} {noun}.", "My {noun} is {adjective}.", "My name is {stranger}.", "{noun}", "{noun} {noun}",
    "What is your favourite {noun}?", "Which {noun} should I {verb}?", "Help me {verb} a {noun}.",
    "What is the square root of the {noun}?", "What do you think of {stranger}?",
    "What is {friend}'s {noun}?", "What {noun} does {friend} {verb}?", "How {adjective} is {friend}'s {noun}?",
    "def {verb}_{noun}(x): return x + {number}", "import {noun}", "SELECT * FROM {noun}s WHERE id = {number};",
    "{noun} = [{number}, {number}]", "print(\"{adjective} {noun}\")", "<div class=\"{noun}\">{verb}</div>",
    "if ({noun} > {number}) {{ {verb}(); }}", "https://www.{noun}.com/{verb}",
)
NEVER_HELD_OUT = ("How old is {friend}?", "How {adjective} is {friend}?", "Is {friend} {adjective}?",
                  "When was {friend} born?", "Why does {friend} {verb}?", "What is the square root of {number}?",
                  "What is {number}% of {number}?", "{number}^2", "Solve 2x + {number} = y.", "{number}", "Why?",
                  "What happened in {number}?", "How {adjective} is {town}?", "What is a {pet}?",
                  "How do I {verb} {food}?", "Can a {pet} {verb}?", "Does {friend} {verb}?")
# fmt: on
SYMBOLS = string.punctuation + "éüñßç¿你好日本привет😀🙂👍"


def draw(rng: random.Random, held_out: bool) -> str:
    """A message that gets REPLY. One that is held out has names and nouns that no other has."""
    names = _side(NAMES, held_out)
    nouns = _side(NOUNS, held_out)
    [sort] = rng.choices(["question", "lookalike", "text", "gibberish", "other"], weights=[42, 26, 12, 10, 10])
    if sort == "text":
        return _text(nouns, rng)
    if sort == "gibberish":
        return " ".join(_gibberish(rng) for _ in range(rng.randint(3 if held_out else 1, 4)))
    if not held_out and rng.random() < 0.3:  # made-up words stand for all those that the lists lack
        names = [made_up_word(rng).capitalize()]
        nouns = [made_up_word(rng), made_up_word(rng)]
    if sort == "lookalike":
        return _lookalike(names, nouns, rng)
    wordings = NEVER_HELD_OUT if sort == "other" and not held_out else QUESTIONS
    return _fill(rng.choice(wordings), names, nouns, rng)


def _side(words: list[str], held_out: bool) -> list[str]:
    return [word for index, word in enumerate(words) if (index % HELD_OUT_EVERY == 0) == held_out]


def _fill(wording: str, names: list[str], nouns: list[str], rng: random.Random) -> str:
    choices = {
        "stranger": names,
        "noun": nouns,
        "verb": VERBS,
        "adjective": ADJECTIVES,
        "friend": world.CAST,
        "town": world.TOPICS["home"].values,
        "pet": world.TOPICS["pet"].values,
        "food": world.TOPICS["food"].values,
        "number": range(rng.choice([10, 100, 2030])),
    }
    text = ""
    for literal, field, _, _ in string.Formatter().parse(wording):  # a field that comes twice is drawn twice
        text += literal + (str(rng.choice(choices[field])) if field else "")
    return text


def _lookalike(names: list[str], nouns: list[str], rng: random.Random) -> str:
    """One of the world's own questions, about someone or something that is not in it."""
    label, topic = rng.choice(list(world.TOPICS.items()))
    [wordings] = rng.choices(
        [topic.questions, topic.who_questions, world.PORTRAITS, world.STORY_REQUESTS], weights=[4, 3, 3, 1]
    )
    wording = world_wordings.reword(rng.choice(wordings), rng)
    if rng.random() < 0.2:
        wording = rng.choice([world_wordings.loose_question(label, rng), world_wordings.loose_who_question(rng)])
    subject = rng.choice(rng.choice([names, nouns]))
    return wording.format(name=subject, value=subject, other=rng.choice(topic.values))


def _text(nouns: list[str], rng: random.Random) -> str:
    """English words in no order. A model this small cannot tell that from prose."""
    sentences = []
    for _ in range(rng.randint(1, 3)):
        lists = rng.choices([LINKS, nouns, VERBS, ADJECTIVES], weights=[6, 2, 1, 1], k=rng.randint(3, 10))
        words = [rng.choice(each) for each in [*lists, nouns]]
        sentences.append(" ".join(words).capitalize() + rng.choice(".?,"))
    return " ".join(sentences)


def _gibberish(rng: random.Random) -> str:
    if rng.random() < 0.4:
        return made_up_word(rng)
    if rng.random() < 0.3:
        return "".join(rng.choices(SYMBOLS, k=rng.randint(1, 4)))
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 10)))
