"""Which of a comparison's models are runs of one configuration, and the table that has a row for each such group."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nanochat.checkpoint import catalog
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.files import json_digest
from nanochat.evals.evaluated_model import facts_of
from nanochat.evals.results import BaseResult
from nanochat.report import overfitting, spread
from nanochat.report.study import CORE, LEFT_TO_RIGHT, VALIDATION
from nanochat.report.table import Mark, Number, Row, Table
from nanochat.train.settings import Settings

# What a run was, besides its flags.
META_KEYS = (
    "objective",
    "recipe",
    "short_share",
    "model_config",
    "total_batch_size",
    "inherited",
    "shards",
    "base_sha256",
)
STREAM_SUFFIXES = ("", " denoiser", " causal")  # of a model's columns


class Origin(NamedTuple):
    configuration: str  # a digest of all that decided the weights, but the seed
    seed: int


Origins = Mapping[str, Origin]  # by the name of a column


def origins(checkpoints: Iterable[Checkpoint]) -> Origins:
    """For each name that a column can have. An export or one of nanochat's files has no seed, and so none.

    Nor has a step at which its run had overfitted, for it must not count towards its method.
    """
    found = {}
    for checkpoint in checkpoints:
        flags = checkpoint.meta.get("user_config", {})
        if "seed" in flags and not overfitting.has_overfitted(facts_of(checkpoint)):
            for suffix in STREAM_SUFFIXES:
                found[checkpoint.name + suffix] = Origin(_digest_without_seed(checkpoint) + suffix, flags["seed"])
    return found


def groups(names: Iterable[str], origins: Origins) -> list[list[str]]:
    """The names of each configuration's runs, in their order. A seed that was run twice counts once."""
    by_configuration: dict[str, dict[int, str]] = {}
    for name in names:
        configuration, seed = origins.get(name, Origin(name, seed=0))
        by_configuration.setdefault(configuration, {}).setdefault(seed, name)
    return [list(by_seed.values()) for by_seed in by_configuration.values()]


def make_table(results: dict[str, BaseResult], origins: Origins) -> Table | None:
    """None unless some configuration has several seeds."""
    all_groups = groups(results, origins)
    if all(len(names) == 1 for names in all_groups):
        return None
    measures = [each for each in (LEFT_TO_RIGHT, VALIDATION, CORE) if any(map(each.read, results.values()))]
    score_name = next((result["core"]["name"] for result in results.values() if "core" in result), "")
    header = ["", "seeds"]
    for measure in measures:
        header += [score_name if measure is CORE else measure.title, "range"]
    rows = []
    for names in all_groups:
        row: Row = [overfitting.marked(names[0], results[names[0]]), Number(len(names), "d")]
        for measure in measures:
            figures = [measure.read(results[name]) for name in names]
            is_bound = measure is VALIDATION and None not in figures and results[names[0]]["bpb"]["is_bound"]
            row += [spread.mean_cell(figures, mark=Mark.UPPER_BOUND if is_bound else None), spread.range_cell(figures)]
        rows.append(row)
    notes = ["Each figure is the mean over the seeds of one configuration. The range is the highest minus the lowest."]
    notes += [f"The row of {names[0]} also has {', '.join(names[1:])}." for names in all_groups if len(names) > 1]
    return Table(header, [rows], notes)


def _digest_without_seed(checkpoint: Checkpoint) -> str:
    """It also leaves out the flags that decide no weight, such as the tag."""
    ignored = {setting.name for setting in Settings.flag_fields() if not setting.metadata["fixed"]}
    ignored |= {"seed", "out_tag"}
    flags = {name: value for name, value in checkpoint.meta["user_config"].items() if name not in ignored}
    facts = [checkpoint.meta.get(key) for key in META_KEYS]
    # One seed may be at its best in the middle, and another at the end.
    is_outcome = checkpoint.suffix == catalog.BEST or checkpoint.meta.get("finished", False)
    step = None if is_outcome else checkpoint.step
    return json_digest([checkpoint.source, step, flags, facts])
