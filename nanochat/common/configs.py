"""Config files: a preset or a TOML file, the configs that it `extends`, and the keys that `--set` changes.

Together they make a list of layers. Each layer has one table a command, and a later layer overrides an earlier one.
"""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanochat.common.errors import UserError, suggest

COMPARE_ONLY = ("only", "chat-tasks")  # keys of [compare] that are not for base_eval
PRESET_DIR = Path(__file__).parents[1] / "presets"
TABLES = (
    "speedrun",
    "sweep",
    "dataset",
    "data_import",
    "tok_train",
    "base_train",
    "base_eval",
    "compare",
    "chat_sft",
    "chat_rl",
    "chat_eval",
)
ConfigTable = dict[str, Any]  # keys are flags; a value that is a table belongs to one objective


@dataclass(frozen=True)
class Layer:
    source: str  # for messages: the preset, the file, or the --set
    tables: dict[str, ConfigTable]

    @property
    def is_preset(self) -> bool:
        return self.source in [path.stem for path in PRESET_DIR.glob("*.toml")]


@dataclass(frozen=True)
class CommandTable:
    """One table or sub-table of one layer."""

    where: str  # for messages
    objective: str | None  # that of a sub-table
    keys: ConfigTable  # without sub-tables
    overrides: bool  # whether another layer lies beneath it


def read_layers(config: str | None, assignments: list[str]) -> list[Layer]:
    """From the config that is extended first to the last --set."""
    layers = _file_layers(config, config_path(config), children=[]) if config else []
    return layers + [_assignment_layer(assignment) for assignment in assignments]


def command_tables(layers: list[Layer], command: str) -> Iterator[CommandTable]:
    """The tables that a command reads. A later one overrides an earlier one for the same objective."""
    # base_eval also reads [compare], so that it gives the figures of the config's table.
    names = ["compare", "base_eval"] if command == "base_eval" else [command]
    for name in names:
        for index, layer in enumerate(layers):
            table = layer.tables.get(name, {})
            keys = {key: value for key, value in table.items() if not isinstance(value, dict)}
            if name != command:
                keys = {key: value for key, value in keys.items() if key.replace("_", "-") not in COMPARE_ONLY}
            yield CommandTable(f"{layer.source}, [{name}]", None, keys, overrides=index > 0)
            for objective, value in table.items():
                if isinstance(value, dict):
                    yield CommandTable(f"{layer.source}, [{name}.{objective}]", objective, value, overrides=index > 0)


def config_path(name: str, folder: Path = Path()) -> Path:
    """A preset's file, or else the file `name`, taken from `folder`."""
    presets = {path.stem: path for path in sorted(PRESET_DIR.glob("*.toml"))}
    if name in presets:
        return presets[name]
    path = folder / Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{path} is neither a preset nor a TOML file. {suggest(name, presets)}")
    return path.resolve()


def has_key(table: ConfigTable, key: str) -> bool:
    """A key may be spelt with hyphens or with underscores."""
    return key.replace("_", "-") in [name.replace("_", "-") for name in table]


def _file_layers(name: str, path: Path, children: list[Path]) -> list[Layer]:
    """The layers of the file's ancestors, and then its own. `children` are the files that extend it."""
    if path in children:
        circle = " extends ".join(str(each) for each in [*children, path])
        raise UserError(f"A config extends itself: {circle}. Remove one `extends`.")
    tables = _read_toml(name, path)
    parent = tables.pop("extends", None)
    layer = _checked_layer(name, tables)
    if parent is None:
        return [layer]
    if not isinstance(parent, str):
        raise UserError(f'{name}: extends must name one preset or file, as in extends = "node".')
    try:
        parent_path = config_path(parent, path.parent)
    except UserError as error:
        raise UserError(f"{name}, extends: {error}") from error
    return [*_file_layers(parent, parent_path, [*children, path]), layer]


def _read_toml(name: str, path: Path) -> ConfigTable:
    try:
        return _lower_case(tomllib.loads(path.read_text(encoding="utf-8-sig")), name)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{name} is not valid UTF-8 TOML: {error}. Mend the file.") from error


def _lower_case(table: ConfigTable, name: str) -> ConfigTable:
    lowered = {}
    for key, value in table.items():
        lowered[key.lower()] = _lower_case(value, name) if isinstance(value, dict) else value
    if len(lowered) < len(table):
        raise UserError(f"{name} has two names that differ only in letter case, among {', '.join(table)}. Drop one.")
    return lowered


def _checked_layer(source: str, tables: ConfigTable) -> Layer:
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise UserError(f"{source}: {name} stands outside any table. Put it under its command, as in [base_train].")
        if name not in TABLES:
            raise UserError(f"{source}: no command reads [{name}]. {suggest(name, TABLES)}")
        if "extends" in table:
            raise UserError(f"{source}: extends stands in [{name}]. Move it to the top of the file, above all tables.")
    return Layer(source, tables)


def split_assignment(assignment: str) -> tuple[list[str], str]:
    """TABLE.KEY=VALUE or TABLE.OBJECTIVE.KEY=VALUE, as the names before the equals sign and the text after it."""
    dotted, _, text = assignment.partition("=")
    names = [name.strip().lower() for name in dotted.split(".")]
    if len(names) not in (2, 3) or not all(names) or not text.strip():
        raise UserError(f"--set {assignment} is not TABLE.KEY=VALUE. Write it as in --set base_train.depth=12.")
    return names, text.strip()


def _assignment_layer(assignment: str) -> Layer:
    names, text = split_assignment(assignment)
    try:
        nested = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        nested = text  # the shell has taken a string's quotes away
    for name in reversed(names):
        nested = {name: nested}
    return _checked_layer(f"--set {assignment}", nested)
