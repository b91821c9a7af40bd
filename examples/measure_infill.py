"""How often a base model of the demo fills a gap exactly right, with and without being told its length.

python examples/measure_infill.py diffusion-d3
"""

import argparse
import random
import time
import zlib
from typing import NamedTuple

import numpy as np

import nanochat
from nanochat.api import Model
from nanochat.data import world
from nanochat.data.tokenizer import Tokenizer

LONGEST_GAP = 8  # tokens


class Case(NamedTuple):
    before: str
    missing: list[str]  # the text of each token
    after: str


def held_out_sentences(split: str) -> list[list[str]]:
    """Facts, sums, questions with their answers, and stories. Half of each kind are for tuning."""
    lines = [line for line in world.lines() if line.held_out]
    kinds = [
        [line.text for line in lines if line.kind in ("forward", "backward")],
        [line.text for line in lines if line.kind == "sum"],
        [f"{line.text} {line.answer}" for line in lines if "question" in line.kind],
        [plot.tell() for plot in world.plots() if plot.held_out],
    ]
    parity = 1 if split == "test" else 0
    return [[text for text in kind if zlib.crc32(text.encode()) % 2 == parity] for kind in kinds]


def draw_cases(tokenizer: Tokenizer, split: str, count: int) -> list[Case]:
    """As many of each length. A gap may start its sentence, and at least one token follows it."""
    rng = random.Random(0)
    kinds = held_out_sentences(split)
    cases: list[Case] = []
    while len(cases) < count:
        length = 1 + len(cases) % LONGEST_GAP
        pieces = [tokenizer.decode([token]) for token in tokenizer.encode(rng.choice(rng.choice(kinds)))]
        if len(pieces) >= length + 2:
            start = rng.randrange(len(pieces) - length)
            end = start + length
            cases.append(Case("".join(pieces[:start]), pieces[start:end], "".join(pieces[end:])))
    return cases


def cut_inside_words(case: Case, rng: random.Random) -> Case:
    """Some characters of the first and the last missing token, from none to all but one, are given."""
    missing = "".join(case.missing)
    start = rng.randrange(len(case.missing[0]))
    end = max(start + 1, len(missing) - rng.randrange(len(case.missing[-1])))
    return Case(case.before + missing[:start], [missing[start:end]], missing[end:] + case.after)


def cut_after_spaces(case: Case) -> Case:
    """As in "Mia ", a gap, "Oslo." """
    before = case.before
    missing = "".join(case.missing)
    after = case.after
    if before and missing.startswith(" ") and len(missing) > 1:
        before += " "
        missing = missing[1:]
    if after.startswith(" ") and len(after) > 1:
        missing += " "
        after = after[1:]
    return Case(before, [missing], after)


def measure(model: Model, label: str, cases: list[Case], give_length: bool = False) -> np.ndarray:
    """Prints a row, and returns 1 for each gap that is exactly right."""
    started = time.process_time()
    is_right = np.zeros(len(cases))
    for index, case in enumerate(cases):
        length = len(case.missing) if give_length else None
        is_right[index] = model.infill(case.before, case.after, length, temperature=0) == "".join(case.missing)
    milliseconds = 1000 * (time.process_time() - started) / len(cases)
    error = is_right.std() / len(cases) ** 0.5
    print(f"{label:34} {is_right.mean():.1%} ± {error:.1%}   {milliseconds:.0f} ms of CPU a gap", flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--split", choices=("test", "tuning"), default="test")
    parser.add_argument("--gaps", type=int, default=400)
    args = parser.parse_args()
    model = nanochat.load(args.model)
    cases = draw_cases(model.engine.tokenizer, args.split, args.gaps)

    told = measure(model, "With the true length", cases, give_length=True)
    found = measure(model, "Without a length", cases)
    ratio = found.mean() / told.mean()
    error = (found - ratio * told).std() / len(cases) ** 0.5 / told.mean()  # the delta method, gap by gap
    print(f"{'  as a share of the row above':34} {ratio:.1%} ± {error:.1%}", flush=True)
    measure(model, "Without a length, cut after spaces", [cut_after_spaces(case) for case in cases])
    rng = random.Random(1)
    measure(model, "Without a length, cut inside words", [cut_inside_words(case, rng) for case in cases])


if __name__ == "__main__":
    main()
