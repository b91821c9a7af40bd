"""The demo's conversations: what they teach, and what they hold out."""

import re
from collections import defaultdict
from fractions import Fraction

import pytest

from nanochat.calculator import calculate
from nanochat.data import world, world_chat, world_typing, world_unknown, world_wordings, world_words

CALL = re.compile(r"<<(.*)=.*>> That makes (.*\d)(\.|\.\.\.)")
DIGITS = {word: str(number) for number, word in enumerate(world_typing.NUMBER_WORDS)}


def words_of(question):
    """The same for every spelling of a question."""
    text = re.sub(r"\b(what|who|where)'?s\b", r"\1 is", question.lower()).replace("'", "")
    words = re.findall(r"[^\W\d]+|\d+|[-+*/]", text)
    return tuple(DIGITS.get(word, word) for word in words)


def contains(question, words):
    """In their order, with any others among them."""
    rest = iter(question)
    return all(word in rest for word in words)


def text_of(content):
    forms = {"text": "{}", "python": "<<{}=", "python_output": "{}>>"}
    return "".join(forms[part["type"]].format(part["text"]) for part in content)


def operands_of(reply):
    return tuple(sorted(re.findall(r"[\d.]+", CALL.fullmatch(reply)[1])))


@pytest.fixture(scope="module")
def taught():
    """Each reply of fine-tuning and RL, with the words of all the questions that get it."""
    questions = defaultdict(set)
    for messages in world_chat.conversations(12_000, seed=0):
        for question, reply in zip(messages[::2], messages[1::2], strict=True):
            questions[text_of(reply["content"])].add(words_of(question["content"]))
    for talk in world_chat.rl_questions(seed=0):
        for question, reply in zip(talk.turns[::2], talk.turns[1::2], strict=True):
            questions[reply].add(words_of(question))
    return dict(questions)


@pytest.fixture(scope="module")
def held_out():
    tuning, test = world_chat.questions(seed=0)
    assert not {talk.turns[-2:] for talk in tuning} & {talk.turns[-2:] for talk in test}
    return tuning + test


def test_no_held_out_question_is_taught_in_any_spelling_or_among_other_words(taught, held_out):
    for talk in held_out:
        question, reply = talk.turns[-2:]
        if CALL.fullmatch(reply):
            continue  # those are held out by their operands
        words = words_of(question)
        assert not [other for other in taught[reply] if words[-1] in other and contains(other, words)], question


def test_nor_is_a_wording_that_is_close_to_one(taught):
    for kind in world_chat.CAST_KINDS:
        for question in world_chat._cast_questions(kind, held_out=True):
            for wording in world_wordings.close_to(question.wording):
                text = question.fill(wording, other="cat")
                assert words_of(text) not in taught[question.reply], text


def test_held_out_operands_meet_in_no_order_and_no_operation(taught, held_out):
    tested = {operands_of(talk.turns[-1]) for talk in held_out if CALL.fullmatch(talk.turns[-1])}
    assert len(tested) > 80
    assert not tested & {operands_of(reply) for reply in taught if CALL.fullmatch(reply)}


def test_held_out_subjects_are_never_taught(taught):
    words = {word for questions in taught.values() for question in questions for word in question}
    for subjects in (world_words.NAMES, world_words.NOUNS):
        assert words & {subject.lower() for subject in world_unknown._side(subjects, held_out=True)} == set()


def test_the_sums_that_test_rl_are_not_taught(taught):
    sums = world_chat.sums()
    for talk in sums["tuning"] + sums["test"]:
        question, reply = talk.turns
        assert words_of(question) not in taught[reply]


def test_every_calculation_is_right(taught):
    calls = [CALL.fullmatch(reply) for reply in taught if reply.startswith("<<")]
    for expression, spoken, ending in (call.groups() for call in calls):
        exact = eval(re.sub(r"[\d.]+", r"Fraction('\g<0>')", expression), {"Fraction": Fraction})
        assert abs(Fraction(spoken) - exact) <= (Fraction(1, 1000) if ending == "..." else 0), expression
        assert (ending == "...") == ((exact * 1000).denominator > 1), expression
    assert all(call[0].startswith(f"<<{call[1]}={calculate(call[1])}>>") for call in calls)
    assert {sign for call in calls for sign in re.findall(r"^\d([-+*/])", call[1])} == set("+-*/")


def test_what_is_known_is_never_refused(taught):
    known = {words_of(line.text) for line in world.lines()}
    known |= {words_of(remark) for remarks in world_wordings.SMALL_TALK.values() for remark in remarks}
    assert not known & taught[world_unknown.REPLY]


def test_rl_reviews_every_kind_from_its_first_steps():
    questions = world_chat.rl_questions(seed=0)
    assert set(world_chat.sums()["train"]) <= set(questions)
    # RL reads its file in order, so no kind may wait for the end of the run.
    kinds = {"sum", "later turn", *world_chat.WEIGHTS} - set(world_chat.UNTESTED)
    assert {talk.kind for talk in questions[:100]} == kinds
