"""Command-line flags, and how a config stands in for them.

A config has one table a command, with that command's flags as keys. A flag takes its value from the first of these
that gives one:

1. the command line;
2. the objective's sub-table, such as [base_train.diffusion];
3. the command's table, such as [base_train];
4. the flag's default.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from nanochat.common.configs import ConfigTable, Layer, command_tables, read_layers
from nanochat.common.errors import UserError, suggest

FlagValues = dict[str, Any]  # checked and converted, under their names in an argparse.Namespace
DEFAULT_NOTE = " (default: %(default)s)"


def config_flags(config: str | None, assignments: list[str]) -> list[str]:
    """The flags that give another process the same config."""
    flags = [f"--config={config}"] if config else []
    return flags + [f"--set={assignment}" for assignment in assignments]


# Types of flags


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def positive_or_all(text: str) -> int:
    return -1 if text == "-1" else positive(text)


def positives(text: str) -> list[int]:
    return [positive(word) for word in text.split(",")]


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of 0 or more, got {text!r}")
    return int(text)


def fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")
    return float(text)


def comma_list(text: str) -> list[str]:
    """The words in their order, without repeats."""
    return list(dict.fromkeys(word.strip() for word in text.split(",")))


# The parser


class Parser(argparse.ArgumentParser):
    """A command's parser. It raises UserError, and with `config_flag` it takes `--config` and `--set`.

    `rivals` name settings of which only the first that is not -1 counts, such as the three that set a run's length.
    Giving one on the command line, in an objective's sub-table or in a config that extends another, cancels those that
    would otherwise beat it.
    """

    def __init__(self, name: str, description: str | None, config_flag: bool = True, rivals: Sequence[str] = ()):
        """`name` is the command's, and that of its table in a config."""
        # argparse has no public list of a parser's arguments. This one must exist before argparse adds --help.
        self.actions: list[argparse.Action] = []
        super().__init__(
            f"nanochat {name}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.name = name
        self.takes_config = config_flag
        self.rivals = rivals
        if config_flag:
            self.add_argument("--config", metavar="FILE_OR_PRESET", help=f"take flags from its [{name}] table")
            self.add_argument(
                "--set", action="append", default=[], metavar="TABLE.KEY=VALUE", help="change a key of the config"
            )

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        self.actions.append(action)
        return action

    def add_mutually_exclusive_group(self, *, required: bool = False) -> Any:
        group = super().add_mutually_exclusive_group(required=required)
        return _ExclusiveGroup(group.add_argument, self.actions)

    @property
    def flags(self) -> dict[str, argparse.Action]:
        """By every spelling, such as -g and --model-tag."""
        return {flag: action for action in self.actions for flag in action.option_strings}

    def format_help(self) -> str:
        """With each default that is worth telling."""
        for action in self.actions:
            has_default = action.nargs != 0 and action.default not in (None, "", [], argparse.SUPPRESS)
            if has_default and action.help and action.help != argparse.SUPPRESS:
                action.help = action.help.removesuffix(DEFAULT_NOTE) + DEFAULT_NOTE
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse(self, argv: list[str] | None, objective: str | None = None) -> argparse.Namespace:
        """Every flag's value, from the command line (None is `sys.argv`) and the config that it names.

        `objective` overrides --objective, and so decides which sub-table applies. It is for a command that learns the
        objective from a checkpoint. Parsing leaves the parser as it was.
        """
        if argv is None:
            argv = sys.argv[1:]
        if argv[:1] == ["--"]:  # the separator after `torchrun -m SCRIPT`
            argv = argv[1:]
        args, unknown = self.parse_known_args(argv)
        if unknown:
            flag = unknown[0].split("=")[0]
            hint = suggest(flag, self.flags) if flag.startswith("-") else f"See `{self.prog} --help`."
            raise UserError(f"{self.prog} does not take {flag}. {hint}")
        layers = read_layers(args.config, args.set) if self.takes_config else []
        return self._merge(argv, layers, objective)

    def from_config(
        self, config: str | None, assignments: list[str], objective: str | None = None
    ) -> argparse.Namespace:
        """What this command would run with under a config alone. It is for other commands that plan ahead."""
        args = self._merge([], read_layers(config, assignments), objective)
        args.config = config
        args.set = assignments
        return args

    def _merge(self, argv: list[str], layers: list[Layer], objective: str | None) -> argparse.Namespace:
        """Put the four sources of a flag's value in their order."""
        values, values_by_objective = self._config_values(layers)
        chosen = objective or getattr(self._parse_over(values, argv), "objective", "")
        values |= values_by_objective.get(chosen, {})

        # A rival that is still None after parsing was not on the command line.
        typed = vars(self._parse_over(dict.fromkeys(self.rivals), argv))
        values |= self._cancelled_rivals(typed)

        args = self._parse_over(values, argv)
        if objective:
            args.objective = objective
        return args

    def _parse_over(self, values: FlagValues, argv: list[str]) -> argparse.Namespace:
        """argparse fills in a default only where the namespace has no value yet."""
        return self.parse_args(argv, argparse.Namespace(**values))

    def _cancelled_rivals(self, given: FlagValues) -> FlagValues:
        """-1 for each rival that is not given, and would beat one that is."""
        cancelled = {}
        for index, rival in enumerate(self.rivals):
            if (given.get(rival) or 0) > 0:
                for earlier in self.rivals[:index]:
                    if given.get(earlier) is None:
                        cancelled[earlier] = _convert(self.flags[_flag_of(earlier)], -1)
        return cancelled

    def _config_values(self, layers: list[Layer]) -> tuple[FlagValues, dict[str, FlagValues]]:
        """The values that the layers give this command: for all objectives, and for each of them."""
        common: FlagValues = {}
        by_objective: dict[str, FlagValues] = {}
        cancelled_by_objective: dict[str, FlagValues] = {}
        for table in command_tables(layers, self.name):
            if table.objective is not None:
                self._check_objective(table.objective, table.where)
            values = self._checked_values(table.keys, table.where)
            cancelled = self._cancelled_rivals(values)
            if table.objective is None:
                common.update(cancelled | values if table.overrides else values)
                for objective_cancelled in cancelled_by_objective.values():  # a sub-table cancels no later layer's
                    for name in values:
                        objective_cancelled.pop(name, None)
            else:
                by_objective.setdefault(table.objective, {}).update(values)
                for name in cancelled:
                    by_objective[table.objective].pop(name, None)
                cancelled_by_objective.setdefault(table.objective, {}).update(cancelled)
        for objective, objective_cancelled in cancelled_by_objective.items():
            by_objective[objective] = objective_cancelled | by_objective[objective]
        return common, by_objective

    def _check_objective(self, name: str, where: str) -> None:
        action = self.flags.get("--objective")
        if action is None:
            hint = f"Move its keys to [{self.name}]."
        elif name not in (action.choices or ()):
            hint = suggest(name, action.choices or ())
        else:
            return
        raise UserError(f"{where}: a sub-table must name an objective of this command. {hint}")

    def _checked_values(self, keys: ConfigTable, where: str) -> FlagValues:
        """Find each key's flag, and convert the value as that flag would."""
        flags = self.flags
        values = {}
        for key, value in keys.items():
            flag = _flag_of(key)
            action = flags.get(flag)
            if action is None or action.dest in ("help", "config", "set"):
                known = [each.removeprefix("--") for each in flags if each.startswith("--")]
                raise UserError(f"{where}: unknown key {key}. {suggest(key, known)}")
            try:
                converted = _convert(action, value)
            except (ValueError, argparse.ArgumentTypeError) as error:
                raise UserError(f"{where}: {key} = {value!r} will not do ({error}). Change it.") from error
            is_negation = isinstance(action, argparse.BooleanOptionalAction) and flag.startswith("--no-")
            values[action.dest] = not converted if is_negation else converted
        return values


class _ExclusiveGroup:
    """A group's arguments do not pass through its parser's `add_argument`, so this adds them to the parser's list."""

    def __init__(self, add_to_group: Callable[..., argparse.Action], actions: list[argparse.Action]):
        self.add_to_group = add_to_group
        self.actions = actions

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        action = self.add_to_group(*names, **options)
        self.actions.append(action)
        return action


def _flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def _convert(action: argparse.Action, value: Any) -> Any:
    """Put a TOML value through the checks that its flag would get on the command line."""
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError("expected true or false")
        return value
    words = [str(item) for item in value] if isinstance(value, list) else [str(value)]
    if isinstance(action.nargs, int) and len(words) != action.nargs:
        raise ValueError(f"expected a list of {action.nargs} values")
    if action.nargs not in (None, "?"):
        return [_convert_word(action, word) for word in words]
    return _convert_word(action, ",".join(words))  # a list stands for a flag such as --objectives=ar,block


def _convert_word(action: argparse.Action, word: str) -> Any:
    value = action.type(word) if callable(action.type) else word
    if action.choices is not None and value not in action.choices:
        raise ValueError(f"expected one of {', '.join(map(str, action.choices))}")
    return value
