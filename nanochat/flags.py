"""Command-line flags, and the TOML files that can stand in for them.

A config has one table a command, with that command's flags as keys. A sub-table such as
[base_train.diffusion] applies to that objective alone. Flags on the command line win.
"""

import argparse
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from nanochat.errors import UserError, suggest

PRESET_DIR = Path(__file__).parent / "presets"
SECTIONS = (
    *("speedrun", "dataset", "data_import", "tok_train", "base_train", "base_eval", "compare"),
    *("chat_sft", "chat_rl", "chat_eval"),
)


def config_path(name: str) -> Path:
    presets = {path.stem: path for path in sorted(PRESET_DIR.glob("*.toml"))}
    if name in presets:
        return presets[name]
    if not Path(name).is_file():
        raise UserError(f"{name} is neither a preset nor a TOML file. {suggest(name, presets)}")
    return Path(name).resolve()


def _lower_case(table: dict[str, Any], name: str) -> dict[str, Any]:
    lowered = {key.lower(): _lower_case(v, name) if isinstance(v, dict) else v for key, v in table.items()}
    if len(lowered) < len(table):
        raise UserError(f"{name} has two names that differ only in letter case, among {', '.join(table)}. Drop one.")
    return lowered


def read_config(name: str) -> dict[str, dict[str, Any]]:
    try:
        config = _lower_case(tomllib.loads(config_path(name).read_text(encoding="utf-8-sig")), name)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{name} is not valid UTF-8 TOML: {error}. Mend the file.") from error
    for section, table in config.items():
        if not isinstance(table, dict):
            raise UserError(
                f"{name}: {section} stands outside any table. Put it under its command, as in [base_train]."
            )
        if section not in SECTIONS:
            raise UserError(f"{name}: no command reads [{section}]. {suggest(section, SECTIONS)}")
    return config


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def positive_or_all(text: str) -> int:
    return -1 if text == "-1" else positive(text)


def positives(text: str) -> list[int]:
    return [positive(word) for word in text.split(",")]


def natural(text: str) -> int:
    return 0 if text == "0" else positive(text)


def comma_list(text: str) -> list[str]:
    return list(dict.fromkeys(word.strip() for word in text.split(",")))


class Parser(argparse.ArgumentParser):
    """A parser that raises UserError, and takes `--config` if its command has a table there."""

    def __init__(self, name: str, description: str | None, config_flag: bool = True):
        super().__init__(f"nanochat {name}", description=description, formatter_class=_Help, allow_abbrev=False)
        self.name = name
        if config_flag:
            self.add_argument("--config", metavar="FILE_OR_PRESET", help=f"take flags from its [{name}] table")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse(self, argv: list[str] | None) -> argparse.Namespace:
        argv = sys.argv[1:] if argv is None else argv
        argv = argv[1:] if argv[:1] == ["--"] else argv  # the separator after `torchrun -m SCRIPT`
        args, unknown = self.parse_known_args(argv)
        if unknown:
            flag = unknown[0].split("=")[0]
            hint = suggest(flag, self._option_string_actions) if flag.startswith("-") else f"See `{self.prog} --help`."
            raise UserError(f"{self.prog} does not take {flag}. {hint}")
        if getattr(args, "config", None) is None:
            return args
        config = read_config(args.config)
        table = config.get(self.name, {})
        if self.name == "base_eval":  # so that it gives the figures of the config's table
            table = {k: v for k, v in config.get("compare", {}).items() if k != "only"} | table
        common = {key: value for key, value in table.items() if not isinstance(value, dict)}
        self.set_defaults(**self._table_defaults(common, f"{args.config}, [{self.name}]"))
        special = {
            key: self._objective_defaults(key, table[key], f"{args.config}, [{self.name}.{key}]")
            for key in table.keys() - common.keys()
        }
        self.set_defaults(**special.get(getattr(self.parse_args(argv), "objective", ""), {}))
        return self.parse_args(argv)

    def _objective_defaults(self, key: str, table: dict[str, Any], where: str) -> dict[str, Any]:
        action = self._option_string_actions.get("--objective")
        objectives: Iterable[str] = (action and action.choices) or ()
        if key not in objectives:
            hint = suggest(key, objectives) if action else f"Move its keys to [{self.name}]."
            raise UserError(f"{where}: a sub-table must name an objective of this command. {hint}")
        return self._table_defaults(table, where)

    def _table_defaults(self, table: dict[str, Any], where: str) -> dict[str, Any]:
        defaults = {}
        for key, value in table.items():
            action = self._option_string_actions.get("--" + key.replace("_", "-"))
            if action is None or action.dest in ("help", "config"):
                keys = [flag[2:] for flag in self._option_string_actions if flag.startswith("--")]
                raise UserError(f"{where}: unknown key {key}. {suggest(key, keys)}")
            try:
                defaults[action.dest] = _convert(action, value)
                if isinstance(action, argparse.BooleanOptionalAction) and key.startswith(("no-", "no_")):
                    defaults[action.dest] = not value
            except (ValueError, argparse.ArgumentTypeError) as error:
                raise UserError(f"{where}: {key} = {value!r} will not do ({error}). Change it.") from error
        return defaults


def _convert(action: argparse.Action, value: Any) -> Any:
    """Put a TOML value through the checks that its flag would get."""
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError("expected true or false")
        return value
    many = action.nargs in ("+", "*")
    words = [str(item) for item in value] if isinstance(value, list) else [str(value)]
    convert = action.type if callable(action.type) else str
    items = [convert(word) for word in (words if many else [",".join(words)])]
    if action.choices is not None and any(item not in action.choices for item in items):
        raise ValueError(f"expected one of {', '.join(map(str, action.choices))}")
    return items if many else items[0]


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        shown = action.default not in (None, "", [], argparse.SUPPRESS) and action.nargs != 0
        return f"{action.help} (default: %(default)s)" if shown else action.help
