"""A command with its arguments as data, which can be stored and later typed out again with other paths."""

import argparse
import os
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from nanochat.common import supervision
from nanochat.common.configs import PRESET_DIR, ConfigTable, read_layers
from nanochat.common.flags import Parser

Arguments = dict[str, list[str]]  # the words of each flag, by "--flag", or of a positional argument, by its name


class ConfigFile(TypedDict):
    path: str
    tables: dict[str, ConfigTable]


class Config(TypedDict):
    """A preset is known by its name. The user's own files are not on other machines, so their contents are kept."""

    preset: str | None
    files: list[ConfigFile]  # each extends the one before it, and the first extends the preset
    assignments: list[str]  # of --set


class Invocation(TypedDict):
    command: str
    arguments: Arguments
    config: NotRequired[Config]
    is_stage: NotRequired[bool]  # whether a speedrun started it


def spelled_out(parser: Parser, values: Mapping[str, Any]) -> Invocation:
    """With a flag for each value that is not the default, so that it needs no config."""
    defaults = {action.dest: action.default for action in parser.actions}
    return Invocation(command=parser.name, arguments=_arguments(parser, values, defaults))


def of_this_process(parser: Parser, values: Mapping[str, Any]) -> Invocation:
    invocation = spelled_out(parser, values)
    invocation["is_stage"] = supervision.VARIABLE in os.environ
    return invocation


def with_config(parser: Parser, args: argparse.Namespace) -> Invocation:
    """For a command that hands its config on to other commands."""
    config = Config(preset=None, files=[], assignments=args.set)
    presets = [path.stem for path in PRESET_DIR.glob("*.toml")]
    for layer in read_layers(args.config, []):
        if layer.source in presets:
            config["preset"] = layer.source
        else:
            config["files"].append(ConfigFile(path=layer.source, tables=layer.tables))
    defaults = vars(parser.from_config(args.config, args.set))
    return Invocation(command=parser.name, arguments=_arguments(parser, vars(args), defaults), config=config)


def _arguments(parser: Parser, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> Arguments:
    arguments: Arguments = {}
    for action in parser.actions:
        value = values.get(action.dest)
        if action.dest in ("config", "set") or value is None or value == defaults[action.dest]:
            continue
        name = next((flag for flag in action.option_strings if flag.startswith("--")), action.dest)
        if action.nargs == 0:
            arguments[name if value else f"--no-{name.removeprefix('--')}"] = []
        elif action.nargs in ("+", "*"):
            arguments[name] = [_word(item) for item in value]
        else:
            arguments[name] = [_word(value)]
    return arguments


def _word(value: object) -> str:
    """What a flag's type turns into this value."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, dict):  # decoding options
        return ",".join(f"{name}={option}" for name, option in value.items()) or "default"
    return str(value)
