"""What the user asked the speedrun for, and what it needs from the commands that it will run."""

import re
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nanochat.common import configs
from nanochat.common.errors import UserError
from nanochat.common.flags import config_flags
from nanochat.data.conversation import Conversations
from nanochat.evals.chat import ChatTask
from nanochat.train.settings import HORIZONS, Settings


@dataclass(frozen=True)
class SpeedrunRequest:
    """The speedrun's flags. Its --help says what each means."""

    config: str
    set: list[str]
    objectives: list[str]
    recipe: str | None
    init_from: str | None
    rl: bool
    data: list[str] | None
    text_field: str | None
    chat_data: list[str] | None
    eval_bundle: str | None
    nproc: int | None
    device_batch_size: int | None
    gpu: str | None
    fp8_on_hopper: bool
    world_documents: int

    @property
    def generates_text(self) -> bool:
        return self.world_documents > 0 and not self.data

    @property
    def has_chat(self) -> bool:
        """A run on the user's own text downloads no conversations."""
        return bool(self.chat_data) or not self.data

    def assignments(self, *tables: str) -> list[str]:
        """The values of --set that change these tables."""
        return [each for each in self.set if configs.split_assignment(each)[0][0] in tables]

    def config_flags(self, *tables: str) -> list[str]:
        """What gives a command these tables."""
        return config_flags(self.config, self.assignments(*tables))

    def batch_flags(self) -> list[str]:
        return [f"--device-batch-size={self.device_batch_size}"] if self.device_batch_size else []

    def has_value(self, table: str, objective: str, key: str) -> bool:
        """Whether the config gives the key for this objective, in its own table or in its command's."""
        layers = configs.read_layers(self.config, self.set)
        is_common = any(configs.has_key(layer.tables.get(table, {}), key) for layer in layers)
        return is_common or self.has_own_value(table, objective, key)

    def own_values(self, table: str, objective: str) -> configs.ConfigTable:
        """What the user's files and --set give this objective, without any preset. The last key has the last word."""
        layers = [layer for layer in configs.read_layers(self.config, self.set) if not layer.is_preset]
        tables = list(configs.command_tables(layers, table))
        common = [each for each in tables if each.objective is None]
        special = [each for each in tables if each.objective == objective]
        values: configs.ConfigTable = {}
        for each in common + special:
            for key, value in each.keys.items():
                name = key.replace("-", "_")
                values.pop(name, None)
                values[name] = value
        return values

    def has_own_value(self, table: str, objective: str, key: str) -> bool:
        """Whether the objective's sub-table has the key, and so overrides its command's table."""
        layers = configs.read_layers(self.config, self.set)
        if self.init_from and table == "base_train" and key.replace("-", "_") in HORIZONS:
            layers = [layer for layer in layers if not layer.is_preset]  # a conversion has a budget of its own
        subtables = [layer.tables.get(table, {}).get(objective) for layer in layers]
        return any(isinstance(subtable, dict) and configs.has_key(subtable, key) for subtable in subtables)


@dataclass(frozen=True)
class Commands:
    """The scripts and the chat tasks stand above this package, so the speedrun's script hands in what is needed."""

    parse: Callable[[str, list[str]], Namespace]  # a command's name and flags, to its settings
    parse_pretraining: Callable[[list[str]], Settings]
    read_conversations: Callable[[list[str], list[str] | None], tuple[Conversations, Conversations]]  # train, val
    read_questions: Callable[[list[str]], ChatTask]
    has_chat_set: Callable[[str, str], bool]  # by task and split
    download_chat_set: Callable[[str, str], object]


# Flags in a command's message that the speedrun takes as they are, or that are not a command's.
UNCHANGED_FLAGS = ("set", "help", "nproc", "nproc-per-node", "eval-bundle", "chat-data", "objective", "recipe")


@contextmanager
def speedrun_advice(request: SpeedrunRequest, table: str, objective: str = "") -> Iterator[None]:
    """Reword a command's error, whose cure names that command's flags, so that the cure works for the speedrun."""

    def reword(match: re.Match[str]) -> str:
        lead = match["lead"] or ""
        name = match["name"]
        if name in UNCHANGED_FLAGS or (name == "device-batch-size" and request.device_batch_size):
            return match[0]
        # The objectives are checked in order. If the first has passed, the cure must leave its settings alone.
        is_special = objective not in ("", request.objectives[0]) or request.has_own_value(table, objective, name)
        owner = f"{table}.{objective}" if is_special else table
        if lead and match["equals"]:
            return f"{lead}--set {owner}.{name}="
        return f"{lead}{owner}.{name}{match['equals']}"

    try:
        yield
    except UserError as error:
        message = re.sub(
            r"(?P<lead>Use |, or |pass )?(?<![\w/-])--(?P<name>[a-z][a-z0-9-]*)(?P<equals>=?)", reword, str(error)
        )
        if message != str(error) and "--set" not in message:
            message += " A setting is changed in the config, or with --set TABLE.KEY=VALUE."
        raise UserError(message) from error
