"""The demo's small world: a fixed cast, facts about it, stories, sums and talk, all from a seed.

Every fact and sum can be worded in several ways, and one of them is held out: training never sees that pairing.
So the demo's tasks ask for a known fact in a known wording, in a sentence that the model has not read.

A base directory knows the demo's documents by their digest. After any change to the text or to the order of the random
draws, the demo needs a new one.
"""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

CAST = ("Mia", "Tom", "Ana", "Ben", "Zoe", "Leo", "Ivy", "Sam", "Eva", "Max", "Ada", "Kai")
PLACES = ("river", "market", "forest", "beach", "garden", "station")
THINGS = ("drum", "kite", "lamp", "book", "coin", "shell", "map", "bell", "key", "hat", "ball", "ring")
DIGITS = range(10)


class Topic(NamedTuple):
    """One kind of fact, and all its wordings."""

    words: str  # the values: one for each of the cast, in order
    forward: tuple[str, ...]  # sentences that end with the value
    backward: tuple[str, ...]  # sentences that end with the name
    questions: tuple[str, ...]  # answered by the first forward sentence
    who_questions: tuple[str, ...]  # answered by the first backward sentence

    @property
    def values(self) -> list[str]:
        return self.words.split()


# fmt: off
TOPICS = {
    "home": Topic(
        "Oslo Rome Lima Cairo Paris Tokyo Delhi Quito Seoul Dublin Nairobi Perth",
        ("{name} lives in {value}.", "The home of {name} is {value}.", "You can visit {name} in {value}.",
         "Every night {name} sleeps in {value}."),
        ("The one who lives in {value} is {name}.", "The town of {value} is home to {name}.",
         "Go to {value} and you will meet {name}.", "Everyone in {value} knows {name}."),
        ("Where does {name} live?", "What is the home of {name}?", "Which town is {name} from?",
         "Where can I visit {name}?"),
        ("Who lives in {value}?", "Whose home is {value}?", "Who is from {value}?"),
    ),
    "pet": Topic(
        "cat dog fox goat duck horse mouse frog rabbit turtle parrot lamb",
        ("{name} has a pet {value}.", "The pet of {name} is a {value}.", "Each morning {name} feeds a {value}.",
         "{name} looks after a little {value}."),
        ("The one who has a {value} is {name}.", "The little {value} belongs to {name}.",
         "Each morning the {value} is fed by {name}.", "The {value} always runs to {name}."),
        ("What pet does {name} have?", "What is the pet of {name}?", "Which animal does {name} feed?",
         "What animal does {name} look after?"),
        ("Who has a {value}?", "Whose pet is the {value}?", "Who feeds the {value}?"),
    ),
    "job": Topic(
        "baker doctor farmer painter pilot sailor teacher singer tailor dancer judge nurse",
        ("{name} works as a {value}.", "The job of {name} is {value}.", "By trade {name} is a {value}.",
         "{name} earns a living as a {value}."),
        ("The one who works as a {value} is {name}.", "Our {value} is called {name}.",
         "If you need a {value}, ask {name}.", "The best {value} around is {name}."),
        ("What does {name} do?", "What is the job of {name}?", "What does {name} work as?",
         "How does {name} earn a living?"),
        ("Who is the {value}?", "Who works as a {value}?", "Which of them is a {value}?"),
    ),
    "food": Topic(
        "bread rice soup cheese honey pasta fish cake beans corn salad pizza",
        ("{name} likes to eat {value}.", "The favourite food of {name} is {value}.",
         "For dinner {name} always wants {value}.", "{name} never tires of {value}."),
        ("The one who likes {value} is {name}.", "Save the {value} for {name}.",
         "All the {value} was eaten by {name}.", "Nobody loves {value} more than {name}."),
        ("What does {name} like to eat?", "What is the favourite food of {name}?",
         "What does {name} want for dinner?", "Which food does {name} love?"),
        ("Who likes {value}?", "Whose favourite food is {value}?", "Who wants {value} for dinner?"),
    ),
}
SUMS = ("{a} + {b} = {sum}.", "{a} plus {b} is {sum}.", "The sum of {a} and {b} is {sum}.",
        "Add {a} to {b} and get {sum}.")
SUM_QUESTIONS = ("What is {a} + {b}?", "What is {a} plus {b}?", "What is the sum of {a} and {b}?", "Add {a} to {b}.")
FOLLOW_UPS = {  # about whoever was just spoken of
    "home": ("And their home?", "Where do they live?", "Which town are they from?"),
    "pet": ("And their pet?", "What pet do they have?", "Which animal do they feed?"),
    "job": ("And their job?", "What do they work as?", "How do they earn a living?"),
    "food": ("And their favourite food?", "What do they like to eat?", "Which food do they love?"),
}
PORTRAITS = ("Tell me about {name}.", "Who is {name}?", "What do you know about {name}?", "Describe {name}.")
STORY_REQUESTS = ("Tell me a story about {name}.", "Write a story about {name}.", "What did {name} do one day?")
WELCOME = f"Hello! Ask me about {CAST[0]} and her friends, or give me a sum."
CAST_LIST = f"I know {', '.join(CAST[:-1])} and {CAST[-1]}."
GREETINGS = (  # (what the user says, the reply)
    ("Hello!", WELCOME),
    ("Hi", WELCOME),
    ("Who are you?", WELCOME),
    ("Who do you know?", CAST_LIST),
    ("Thank you!", "You are welcome."),
)
# fmt: on


class Line(NamedTuple):
    """One wording of one fact or sum."""

    kind: str  # forward, backward, question, sum or sum question
    text: str
    answer: str  # the reply to a question; of a statement, its last word
    held_out: bool
    topic: str = ""
    name: str = ""
    wording: str = ""  # with its fields not filled in


def lines() -> Iterator[Line]:
    """Every wording of every fact and sum. Which one is held out rotates, so that each wording is learned."""
    for topic_index, label in enumerate(TOPICS):
        for person in range(len(CAST)):
            yield from _fact_lines(label, person, rotation=person + topic_index)
    for a, b in itertools.product(DIGITS, DIGITS):
        yield from _sum_lines(a, b)


def _fact_lines(label: str, person: int, rotation: int) -> Iterator[Line]:
    """Every wording of one person's fact on one topic."""
    topic = TOPICS[label]
    name = CAST[person]
    value = topic.values[person]
    for kind, wordings, answer in (
        ("forward", topic.forward, value),
        ("backward", topic.backward, name),
        ("question", topic.questions, topic.forward[0].format(name=name, value=value)),
        ("question", topic.who_questions, topic.backward[0].format(name=name, value=value)),
    ):
        # A statement's first wording is also the reply to questions, so training always sees it.
        first = 0 if kind == "question" else 1
        held_out = first + rotation % (len(wordings) - first)
        for index, wording in enumerate(wordings):
            text = wording.format(name=name, value=value)
            yield Line(kind, text, answer, index == held_out, label, name, wording)


def _sum_lines(a: int, b: int) -> Iterator[Line]:
    statements = [wording.format(a=a, b=b, sum=a + b) for wording in SUMS]
    held_out = 1 + (a + 2 * b) % (len(SUMS) - 1)  # never the first, which is the reply to questions
    for index, statement in enumerate(statements):
        yield Line("sum", statement, str(a + b), index == held_out)
    held_out = (a + 3 * b) % len(SUM_QUESTIONS)
    for index, wording in enumerate(SUM_QUESTIONS):
        yield Line("sum question", wording.format(a=a, b=b), statements[0], index == held_out)


class Plot(NamedTuple):
    hero: str
    place: str
    thing: str
    friend: str

    @property
    def held_out(self) -> bool:
        """In training, this hero never finds this thing."""
        return (CAST.index(self.hero) - THINGS.index(self.thing)) % 6 == 0

    def tell(self) -> str:
        hero, place, thing, friend = self
        return (
            f"One day {hero} went to the {place} and found a {thing}. "
            f"{hero} gave the {thing} to {friend}, and {friend} was glad to have the {thing}."
        )


def plots() -> list[Plot]:
    every = itertools.starmap(Plot, itertools.product(CAST, PLACES, THINGS, CAST))
    return [plot for plot in every if plot.hero != plot.friend]


def documents(count: int, seed: int) -> Iterator[str]:
    """The pretraining text. A document is one story, or one to three sentences of one kind."""
    rng = random.Random(seed)
    seen = [line for line in lines() if not line.held_out]
    facts = [line.text for line in seen if line.kind in ("forward", "backward")]
    sums = [line.text for line in seen if line.kind == "sum"]
    fact_talk = [f"{line.text} {line.answer}" for line in seen if line.kind == "question"]
    sum_talk = [f"{line.text} {line.answer}" for line in seen if line.kind == "sum question"]
    stories = [plot.tell() for plot in plots() if not plot.held_out]
    sources = [facts, sums, fact_talk, sum_talk, stories, _remarks()]
    for source in rng.choices(sources, weights=[18, 7, 6, 3, 4, 1], k=count):
        n_texts = 1 if source is stories else rng.randint(1, 3)
        yield " ".join(rng.sample(source, n_texts))


def _remarks() -> list[str]:
    """Wordings that only conversations use, so that the tokenizer learns their words. They tell no facts here."""
    remarks = [wording.format(name="someone") for wording in PORTRAITS + STORY_REQUESTS]
    for wordings in FOLLOW_UPS.values():
        remarks += wordings
    for greeting, reply in GREETINGS:
        remarks += [greeting, reply]
    return remarks + ["Work out one times two minus three.", "2 * 3 - 1? That makes 5."]
