"""The demo's questions for the calculator: all arithmetic but the sums of two digits, which its models know."""

import operator
import random
import re
import zlib

# fmt: off
SPELLINGS = {"+": ("+", "plus"), "-": ("-", "minus"), "*": ("*", "times", "times", "x", "multiplied by"),
             "/": ("/", "/", "divided by", "divided by", "over")}
FRAMES = ("What is {}?", "What is {}?", "What is {}?", "{}", "{}", "{} = ?", "Work out {}.", "Calculate {}.",
          "How much is {}?", "What does {} make?", "Compute {}.", "Solve {}.", "{} equals?", "The result of {}?")
SENTENCES = {
    "+": ("Add {a} to {b}.", "Add {a} and {b}.", "What is the sum of {a} and {b}?"),
    "-": ("Subtract {b} from {a}.", "What is {a} take away {b}?"),
    "*": ("Multiply {a} by {b}.", "Multiply {a} and {b}.", "What is the product of {a} and {b}?"),
    "/": ("Divide {a} by {b}.", "Split {a} into {b}."),
}
# fmt: on
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
BY_ZERO = "I cannot divide by 0."


def draw(rng: random.Random, held_out: bool) -> tuple[str, str]:
    """A question and its reply. Operands that are held out are so in any order, and with any operation."""
    while True:
        terms = _draw_terms(rng)
        if not _is_known_by_heart(terms) and _is_held_out(terms[::2]) == held_out:
            return _question(terms, rng), _reply(terms)


def draw_sum(wording: str, rng: random.Random) -> tuple[str, str]:
    """The same for a sum in this wording, which has {a} and {b}. It is never held out."""
    while True:
        terms = [str(_draw_number(rng)), "+", str(_draw_number(rng))]
        if not _is_known_by_heart(terms) and not _is_held_out(terms[::2]):
            return wording.format(a=terms[0], b=terms[2]), _reply(terms)


def _is_known_by_heart(terms: list[str]) -> bool:
    return bool(re.fullmatch(r"\d\+\d", "".join(terms)))


def _is_held_out(operands: list[str]) -> bool:
    return zlib.crc32(" ".join(sorted(operands)).encode()) % 10 == 0


def _draw_terms(rng: random.Random) -> list[str]:
    """Operands with signs between them, such as ["7", "*", "8"]."""
    a = _draw_number(rng)
    b = _draw_number(rng)
    sign = rng.choice(list(SPELLINGS))
    if rng.random() < 0.05:
        return [str(a), sign, str(b), rng.choice("+-*"), str(rng.randrange(20))]
    if rng.random() < 0.03:
        return [f"{a}.{rng.randint(1, 9)}", sign, str(b % 100)]
    if sign == "/" and a * b < 10_000 and rng.random() < 0.7:  # people mostly ask for divisions that come out even
        a *= b
    return [str(a), sign, str(b)]


def _draw_number(rng: random.Random) -> int:
    [numbers] = rng.choices(
        [range(10), range(10, 21), range(10, 100), range(100, 1000), range(1000, 10_000), range(50, 1050, 50)],
        weights=[30, 12, 30, 16, 7, 5],
    )
    return rng.choice(numbers)


def _question(terms: list[str], rng: random.Random) -> str:
    if len(terms) == 3 and rng.random() < 0.2:
        a, sign, b = terms
        return rng.choice(SENTENCES[sign]).format(a=a, b=b)
    words = [rng.choice(SPELLINGS[term]) if term in SPELLINGS else term for term in terms]
    return rng.choice(FRAMES).format(" ".join(words))


def _evaluate(terms: list[str]) -> float:
    """Split at the sign that is applied last."""
    if len(terms) == 1:
        return float(terms[0]) if "." in terms[0] else int(terms[0])
    sums = [index for index, term in enumerate(terms) if term in ("+", "-")]
    last = max(sums, default=len(terms) - 2)
    return OPERATIONS[terms[last]](_evaluate(terms[:last]), _evaluate(terms[last + 1 :]))


def _reply(terms: list[str]) -> str:
    """It repeats the calculator's result. Long decimals trail off, since to copy is easier than to round."""
    try:
        result = _evaluate(terms)
    except ZeroDivisionError:
        return BY_ZERO
    exact = str(round(result, 9))  # the calculator gives 4.1 * 45 as 184.49999999999997
    whole, _, decimals = exact.removesuffix(".0").partition(".")
    if not decimals:
        spoken = f"{whole}."
    elif len(decimals) <= 3:
        spoken = f"{exact}."
    else:
        spoken = f"{whole}.{decimals[:3]}..."
    return f"<<{''.join(terms)}={result}>> That makes {spoken}"
