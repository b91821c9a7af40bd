"""A report's "To repeat this": every command from an empty base directory to its figures.

A model that a speedrun made is repeated by that speedrun. Any other is repeated from the settings in its checkpoint,
and not from the line that was typed, which may name a config that has since changed, or be that of a resumed run.
"""

import argparse
import re
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nanochat.checkpoint import best, catalog
from nanochat.checkpoint.checkpoint import SOURCES, Checkpoint, newest, root_dir, tag_dir
from nanochat.common import invocation as invocations
from nanochat.common.errors import UserError
from nanochat.common.flags import Parser
from nanochat.common.invocation import Invocation
from nanochat.data import shards
from nanochat.report import history, repeat_data
from nanochat.report.portable import WORK_DIR, Inputs
from nanochat.train import conversion
from nanochat.train.chat_settings import RlSettings, SftSettings
from nanochat.train.settings import CommonSettings, Settings

TRAINERS: dict[str, tuple[str, type[CommonSettings]]] = {
    "base": ("base_train", Settings),
    "sft": ("chat_sft", SftSettings),
    "rl": ("chat_rl", RlSettings),
}


@dataclass(frozen=True)
class Instructions:
    script: str  # for a shell, in an empty folder
    needs: dict[str, str]  # the author's files: where each goes, and what it is
    notes: list[str]


def for_comparison(models: list[Checkpoint], comparison: Invocation) -> Instructions:
    """`models` are all that the report shows."""
    script = _Script()
    # Speedruns come first, for they refuse a tag that holds another run.
    for model in sorted(models, key=lambda model: history.speedrun_of(model) is None):
        script.add_model(model)
    for model in models:
        for evaluation in history.evaluations_of(model):
            script.add_evaluation(evaluation)
    return script.finish(comparison)


def for_sweep(tags: list[str], sweep: Invocation) -> Instructions:
    """A sweep trains and scores the runs with these tags, but it needs its text, and any model that they start from."""
    script = _Script()
    for run in filter(None, (newest(tag_dir(tag)) for tag in tags)):
        parent = _parent(run)
        if parent:
            script.add_model(parent)
    return script.finish(sweep)


class _Script:
    """Collects the commands, each once, and each after those that it depends on."""

    def __init__(self) -> None:
        self.inputs = Inputs(has_demo_files=repeat_data.is_generated())
        self.commands: list[str] = []
        self.notes: list[str] = []
        self.visited: set[Path] = set()  # one command makes all the steps in a run's folder
        self.has_data = False
        self.has_speedrun = False

    def add_model(self, model: Checkpoint) -> None:
        if model.folder in self.visited:
            return
        self.visited.add(model.folder)
        if model.stands_alone:  # the command that names it shows where it goes
            if "/" not in model.given_name:
                self.inputs.needs[model.given_name] = "a model's folder"
            return
        if "recipe" not in model.meta:  # nanochat itself trained it
            self._add_data()
            place = f"{SOURCES[model.source].folder_name}/{model.tag}"
            what = f"the checkpoints of {model.name}, which nanochat trained"
            self._add(repeat_data.copy_into_base_dir(self.inputs, model.folder, place, what))
            return
        parent = _parent(model)
        speedrun = history.speedrun_of(model)
        if parent:
            self.add_model(parent)
        if speedrun:
            self._add_speedrun(speedrun)
        else:
            self._add_training(model, parent)

    def add_evaluation(self, evaluation: history.EvaluationRecord) -> None:
        """Its other models must be made too, though the report may not show them."""
        for name in evaluation["models"]:
            other = _find(name)
            if other:
                self.add_model(other)
        self._add_command(evaluation["invocation"])

    def finish(self, last: Invocation) -> Instructions:
        self._add_data()
        self._add_command(last)
        lines = [f'export NANOCHAT_BASE_DIR="$PWD/{WORK_DIR}"', *self.commands]
        return Instructions("\n".join(lines), self.inputs.needs, list(dict.fromkeys(self.notes)))

    def _add(self, command: str) -> None:
        if command not in self.commands:
            self.commands.append(command)

    def _add_command(self, invocation: Invocation) -> None:
        if not (invocation.get("is_stage") and self.has_speedrun):
            self._add(self.inputs.shell(invocation))

    def _add_speedrun(self, speedrun: Invocation) -> None:
        """It makes its own text and tokenizer. Without a terminal to read, it does not stay to serve the chat page."""
        self._add(self.inputs.shell(speedrun, "< /dev/null"))
        self.has_data = True
        self.has_speedrun = True

    def _add_data(self, tokenizer_comes_with_a_model: bool = False) -> None:
        if self.has_data:
            return
        self.has_data = True
        if not repeat_data.is_generated():
            steps = repeat_data.steps(self.inputs, tokenizer_comes_with_a_model)
            self.commands += steps.commands
            self.notes += steps.notes
        elif history.speedruns():
            self._add_speedrun(history.speedruns()[-1]["invocation"])
        else:
            self._add(self.inputs.shell(repeat_data.demo_speedrun(), "< /dev/null"))
            self.notes.append(
                "The speedrun that generated the text was not recorded. The one here is only for the text, the "
                "tokenizer, the tasks and the conversations, and its conversations may differ."
            )

    def _add_training(self, model: Checkpoint, parent: Checkpoint | None) -> None:
        command, kind = TRAINERS[model.source]
        parser = Parser(command, None, config_flag=False)
        kind.add_flags(parser)
        values = vars(parser.parse([])) | model.meta["user_config"]
        values["objective"] = model.objective
        parent_flag = "init_from" if model.source == "base" else "model_tag"
        is_parent_elsewhere = bool(values[parent_flag]) and parent is None
        self._add_data(tokenizer_comes_with_a_model=is_parent_elsewhere)

        if model.source == "base":
            values |= _defaults_of_its_time(model, values)
            if values["core_metric_every"] <= 0:
                values["eval_bundle"] = None  # it was not read
            if values["init_from"]:  # the parent's shape would stand in for any of these that were left out
                parser.set_defaults(**dict.fromkeys(conversion.shape_flags(model)))
            if shards.all_paths() and shards.changes(model.meta.get("shards", {}), shards.fingerprint("train")):
                self.notes.append(f"{model.name} was trained on other text than these commands make.")
        if model.source == "sft":
            values["left_to_right_share"] = model.meta["user_config"].get("left_to_right_share", 0.0)
        if parent:
            values[parent_flag] = f"{parent.name}@{parent.step}" if model.source == "base" else parent.name
        elif is_parent_elsewhere:
            values[parent_flag] = self._parent_elsewhere(model, values[parent_flag])
        last = newest(model.folder)
        if last and not last.meta.get("finished", True):
            self.notes.append(f"{last.name} had got only to step {last.step}, and its command takes it to the end.")

        replaces = ["--overwrite"] if self.has_speedrun else []  # the speedrun may have used this tag
        self._add(self.inputs.shell(invocations.spelled_out(parser, values), *replaces))

    def _parent_elsewhere(self, model: Checkpoint, stored_name: str) -> str:
        """The name of a parent that is no run of this base directory. Fine-tuning stores only its last part."""
        typed = [word.rpartition("=")[2] for word in shlex.split(model.meta.get("provenance", {}).get("command", ""))]
        typed = [re.sub(r"@[0-9]+$", "", word) for word in typed]  # the step has a flag of its own
        name = next((word for word in typed if word.rstrip("/").endswith(f"/{stored_name}")), stored_name)
        place, _ = catalog.split_source(name)
        if "/" in place:  # a path, or a repository on the hub
            return name
        what = f"an export of the model that {model.name} started from, whose own training is not on record"
        return self.inputs.place(catalog.split_name(place)[0], what)


def _defaults_of_its_time(model: Checkpoint, values: dict[str, Any]) -> dict[str, Any]:
    """Flags for those parts of a run's recipe that its flags would today leave at other values."""
    settings = Settings.from_flags(argparse.Namespace(**values))
    then = asdict(model.make_objective().recipe) | {"short_share": model.meta.get("short_share", 0.0)}
    now = asdict(settings.full_recipe()) | {"short_share": float(settings.short_rows().share)}
    return {name: value for name, value in then.items() if value != now[name]}


def _parent(model: Checkpoint) -> Checkpoint | None:
    """The checkpoint in this base directory that the model's run started from, if it is still as it was."""
    if model.source == "base":
        inherited = model.meta.get("inherited")
        if not inherited:
            return None
        parent = best.at_step(tag_dir(inherited["tag"], inherited.get("source", "base")), inherited["step"])
        # An older run has recorded fewer facts about its parent.
        is_same = parent and parent != model and inherited.items() <= conversion.inherited_from(parent).items()
        return parent if is_same else None
    flags = model.meta["user_config"]
    tag, _ = catalog.split_source(catalog.split_name(flags["model_tag"])[0])
    candidates = [best.at_step(root_dir(source) / tag, flags["model_step"]) for source in SOURCES]
    return next((each for each in candidates if each and each.digest == model.meta.get("base_sha256")), None)


def _find(name: str) -> Checkpoint | None:
    try:
        return catalog.find(name, quiet=True)
    except UserError:
        return None
