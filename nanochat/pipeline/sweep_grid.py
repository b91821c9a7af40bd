"""The runs that a sweep asks for: every objective, with every value of the varied flags, on every seed."""

import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

from nanochat.common.errors import UserError, suggest
from nanochat.common.files import json_digest
from nanochat.objectives import DEFAULT_OBJECTIVE, OBJECTIVES
from nanochat.report import portable
from nanochat.report.study import GridCell
from nanochat.train.settings import HORIZONS, Settings, objective_options, objectives_with

Flags = dict[str, str]  # of base_train, by their names without the two hyphens
Choices = dict[str, list[str]]  # the values of each flag
LENGTH_FLAGS = [name.replace("_", "-") for name in HORIZONS]
# The first of these that has several values is the budget, along which a method's runs make a curve.
BUDGET_FLAGS = [*LENGTH_FLAGS, "depth", "aspect-ratio"]
RESERVED_FLAGS = {
    "seed": "Use --seeds.",
    "objective": "Use --objectives.",
    "model-tag": "It names each run itself, after --name.",
}
LONGEST_TAG = 120  # characters


class Entry(NamedTuple):
    """A word of --objectives, such as diffusion, ar:dropout=0.1 or ar:num-epochs=2/4/8."""

    objective: str
    own: Choices

    def choices(self, varied: Choices) -> Choices:
        """Its own values of a flag replace the varied ones."""
        shared = {flag: values for flag, values in varied.items() if _takes(self.objective, flag)}
        return shared | self.own


@dataclass(frozen=True)
class GridRun:
    tag: str
    objective: str
    seed: int
    flags: Flags  # the entry's own and the varied ones
    cell: GridCell

    def training_flags(self) -> list[str]:
        """What base_train gets beside the config."""
        words = [f"--objective={self.objective}"]
        for name, value in self.flags.items():
            if value in ("true", "false"):  # not every switch has a flag that turns it off
                words.append(f"--set=base_train.{self.objective}.{name}={value}")
            else:
                words.append(f"--{name}={value}")
        return [*words, f"--seed={self.seed}", f"--model-tag={self.tag}"]


def parse_entry(word: str) -> Entry:
    objective, *assignments = word.split(":")
    if objective not in OBJECTIVES:
        raise UserError(f"--objectives has the unknown name {objective!r}. {suggest(objective, OBJECTIVES)}")
    where = f"--objectives {word}"
    own = dict(_split(each, "/", where, example="--objectives ar,diffusion:recipe=best") for each in assignments)
    return Entry(objective, own)


def parse_varied(words: list[str]) -> Choices:
    """A later word about the same flag replaces an earlier one, so that the command line overrides the config."""
    return dict(_split(word, ",", f"--vary {word}", example="--vary depth=4,6") for word in words)


def _split(assignment: str, separator: str, where: str, example: str) -> tuple[str, list[str]]:
    """FLAG=VALUES, as the flag and its distinct values."""
    typed_name, _, text = assignment.partition("=")
    name = typed_name.strip().removeprefix("--").replace("_", "-")
    values = list(dict.fromkeys(value.strip() for value in text.split(separator)))
    if not name or "" in values:
        raise UserError(f"{where} needs a flag, an equals sign and a value. Write it as in {example}.")
    if name in RESERVED_FLAGS:
        raise UserError(f"{where}: the sweep sets --{name} itself. {RESERVED_FLAGS[name]}")
    known = [setting.replace("_", "-") for setting in Settings().to_json()]
    if name not in known:
        raise UserError(f"{where}: base_train has no flag {name}. {suggest(name, known)}")
    return name, values


def make_grid(name: str, entries: list[Entry], varied: Choices, seeds: list[int]) -> list[GridRun]:
    """The reference's runs come first. It is the first AR entry if there is one, and otherwise the first entry."""
    _check_flags(entries, varied)
    reference = next((entry for entry in entries if entry.objective == DEFAULT_OBJECTIVE), entries[0])
    entries = [reference, *(entry for entry in entries if entry is not reference)]
    changing = {flag for entry in entries for flag, values in entry.choices(varied).items() if len(values) > 1}
    budget_flag = next((flag for flag in BUDGET_FLAGS if flag in changing), None)

    def method_name(entry: Entry, flags: Flags) -> str:
        shown = [flag for flag in flags if flag != budget_flag and (flag in changing or flag in entry.own)]
        return " ".join([entry.objective, *(f"{flag}={_public(flags[flag])}" for flag in shown)])

    runs = []
    for entry in entries:
        choices = entry.choices(varied)
        for combination in itertools.product(*choices.values()):
            flags = dict(zip(choices, combination, strict=True))
            # Another entry is compared with the reference under the same flags, and the reference with its first.
            reference_flags = _nearest(reference.choices(varied), {} if entry is reference else flags)
            cell = GridCell(
                method=method_name(entry, flags),
                budget=f"{budget_flag}={flags[budget_flag]}" if budget_flag in flags else "",
                reference=method_name(reference, reference_flags),
            )
            for seed in seeds:
                runs.append(GridRun(_tag(name, entry.objective, flags, seed), entry.objective, seed, flags, cell))
    _check_tags(runs)
    return runs


def _nearest(choices: Choices, wanted: Flags) -> Flags:
    """For each flag, the wanted value if it is among the choices, and otherwise the first."""
    return {flag: wanted[flag] if wanted.get(flag) in values else values[0] for flag, values in choices.items()}


def _takes(objective: str, flag: str) -> bool:
    """An option of some objectives, such as --block-size, is varied only for those."""
    option = flag.replace("-", "_")
    return option not in objective_options() or objective in objectives_with(option)


def _check_flags(entries: list[Entry], varied: Choices) -> None:
    """Refuse a flag that would have no effect, for its runs would pass for different ones."""
    for flag in varied:
        if not any(_takes(entry.objective, flag) for entry in entries):
            takers = " or ".join(objectives_with(flag.replace("-", "_")))
            raise UserError(f"--vary {flag} is an option of {takers}. Add that to --objectives, or drop the flag.")
    for entry in entries:
        lengths = [flag for flag in LENGTH_FLAGS if flag in entry.choices(varied)]
        if len(lengths) > 1:
            raise UserError(
                f"{' and '.join(lengths)} each set the length of a run, and only one can count. Keep one of them "
                "in --vary, --objectives and the config's [sweep] table."
            )


def _public(value: str) -> str:
    """Names and tags go into the report, where a whole path must not."""
    return f"{portable.last_name(value)}-{json_digest(value)[:6]}" if portable.is_absolute(value) else value


def _tag(name: str, objective: str, flags: Flags, seed: int) -> str:
    """It does not depend on the rest of the grid, so a sweep that gains values or seeds keeps its finished runs."""
    words = [name, objective, *(f"{flag}-{_public(flags[flag])}" for flag in sorted(flags))]
    stem = re.sub(r"[^\w.+-]", "-", "_".join(words))
    if len(stem) > LONGEST_TAG:
        stem = f"{stem[:LONGEST_TAG]}-{json_digest(stem)[:8]}"
    return f"{stem}_seed-{seed}"


def _check_tags(runs: list[GridRun]) -> None:
    tags = [run.tag.lower() for run in runs]  # some file systems ignore the case
    for run in runs:
        if tags.count(run.tag.lower()) > 1:
            raise UserError(f"Two runs would both be saved as {run.tag}. Give each objective and each value once.")
