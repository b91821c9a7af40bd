"""Commands as text that works on another machine, and that has none of this machine's paths.

The reader works in an empty folder. The base directory is WORK_DIR there, and the author's own files go in INPUT_DIR.
"""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanochat.checkpoint import catalog, hub
from nanochat.common import configs
from nanochat.common.invocation import Config, Invocation
from nanochat.data.readers import HUB

WORK_DIR = "work"
INPUT_DIR = "inputs"
DEMO_FOLDERS = ("demo_chat", "demo_bundle")  # which the demo's speedrun writes into the base directory
LINE_WIDTH = 100

# Settings, by their names without dashes in front
CONTENTS = {  # of the files that they name
    "data": "text or conversations",
    "val-data": "conversations",
    "chat-data": "conversations",
    "eval-bundle": "tasks",
    "questions": "questions",
}
MODELS = ("init-from", "model-tag", "tags", "judge", "hf-path")
TEXTS = ("sample-prompts", "description", "infill-example")  # which may look like anything
# These say where and how a command ran, and not what it computes. No report may switch a safeguard off either.
LOCAL = (
    *("json", "run", "run-name", "device-type", "nproc", "own-base-dir", "preset"),
    *("resume", "resume-from-step", "overwrite", "allow-unsafe-code"),
)


def is_path(model_name: str) -> bool:
    """As opposed to a tag, or to a repository on the hub. It may have SOURCE/ before it, and @STEP after it."""
    place, _ = catalog.split_source(catalog.split_name(model_name)[0])
    return "/" in place and (not hub.NAME.fullmatch(place) or Path(place).exists())


def is_absolute(name: str) -> bool:
    """Of a file or of a model. Such a path may have the user's name in it."""
    return catalog.split_source(name)[0].startswith(("/", "~"))


def last_name(path: str) -> str:
    """A path's last part, unless that is the user's name."""
    resolved = Path(path).expanduser().absolute()
    if resolved.name in ("", ".."):
        resolved = resolved.resolve()
    return "home" if resolved == Path.home() else resolved.name


class Inputs:
    """Gives each of the author's paths a place in the reader's folder, and remembers what the reader must get."""

    def __init__(self, has_demo_files: bool = False):
        self.has_demo_files = has_demo_files
        self.needs: dict[str, str] = {}  # what each place must hold, in words
        self._places: dict[Path, str] = {}

    def place(self, path: str, what: str, name: str | None = None) -> str:
        """It keeps the file's name, which may say its format, or name a task."""
        if path in self.needs:  # it is a place already
            return path
        original = Path(path).expanduser().absolute()
        for part in (original, original.parent):
            if self.has_demo_files and part.name in DEMO_FOLDERS:
                return f"{WORK_DIR}/{original.relative_to(part.parent)}"
        if original not in self._places:
            name = name or last_name(path)
            place = f"{INPUT_DIR}/{name}"
            if place in self.needs:
                place = f"{INPUT_DIR}/{len(self.needs) + 1}/{name}"
            self._places[original] = place
            self.needs[place] = what
        return self._places[original]

    def value(self, setting: str, value: Any) -> Any:
        """A setting's value, with a place for each path in it."""
        name = _plain(setting)
        if isinstance(value, list):
            return [self.value(setting, item) for item in value]
        if not isinstance(value, str) or not value or name in TEXTS or value.startswith(HUB):
            return value
        if name == "vary":
            return self._swept(value)
        if name in MODELS:
            return self._model(value) if is_path(value) else value
        if name in CONTENTS or is_absolute(value):
            return self.place(value, f"the {CONTENTS.get(name, 'file')} of --{name}")
        return value

    def _model(self, name: str) -> str:
        run, suffix = catalog.split_name(name)
        path, _ = catalog.split_source(run)
        return run.removesuffix(path) + self.place(path, "a model's folder") + suffix

    def _swept(self, assignment: str) -> str:
        """A sweep's FLAG=V1,V2."""
        flag, equals, values = assignment.partition("=")
        return flag + equals + ",".join(self.value(flag, values.split(",")))

    def settings(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self.value(name, value) for name, value in values.items() if _plain(name) not in LOCAL}

    def shell(self, invocation: Invocation, *more_flags: str) -> str:
        """The command, after those that write its config files."""
        positionals = []
        flags = []
        for name, words in self.settings(invocation["arguments"]).items():
            if not name.startswith("--"):
                positionals += [shlex.quote(word) for word in words]
            elif len(words) == 1:
                flags.append(f"{name}={shlex.quote(words[0])}")
            else:
                flags.append(shlex.join([name, *words]))
        lines: list[str] = []
        if "config" in invocation:
            lines, config = self._config_files(invocation["config"])
            flags += self._assignments(invocation["config"])
            if config:
                positionals.append(shlex.quote(config if invocation["command"] == "speedrun" else f"--config={config}"))
        lines.append(_wrapped([f"nanochat {invocation['command']}", *positionals, *flags, *more_flags]))
        return "\n".join(lines)

    def _config_files(self, config: Config) -> tuple[list[str], str | None]:
        """The lines that write them, and the name to give to --config."""
        lines = []
        parent = config["preset"]
        for number, file in enumerate(config["files"], 1):
            # A sweep is named after its config, so the last keeps its name. The others may have had the same one.
            prefix = "" if number == len(config["files"]) else f"{number}-"
            name = f"{prefix}{Path(file['path']).stem}.toml"
            lines.append(f"cat > {shlex.quote(name)} <<'EOF'")
            if parent:
                lines.append(f"extends = {_toml(parent)}")
            lines += [f"{key} = {value}" for key, value in self._dotted(file["tables"])]
            lines.append("EOF")
            parent = name
        return lines, parent

    def _assignments(self, config: Config) -> list[str]:
        layers = configs.read_layers(None, config["assignments"])
        pairs = [pair for layer in layers for pair in self._dotted(layer.tables)]
        return [shlex.join(["--set", f"{key}={value}"]) for key, value in pairs]

    def _dotted(self, table: configs.ConfigTable, prefix: str = "") -> Iterator[tuple[str, str]]:
        """Each key as TABLE.KEY, with its value as TOML."""
        for key, value in self.settings(table).items():
            if isinstance(value, dict):
                yield from self._dotted(value, f"{prefix}{key}.")
            else:
                yield prefix + key, _toml(value)


def _plain(setting: str) -> str:
    return setting.removeprefix("--").replace("_", "-")


def _toml(value: object) -> str:
    """JSON's numbers, switches, strings and lists are TOML's too."""
    return json.dumps(value, ensure_ascii=False)


def _wrapped(parts: list[str]) -> str:
    lines = [parts[0]]
    for part in parts[1:]:
        if len(lines[-1]) + len(part) > LINE_WIDTH:
            lines.append("   ")
        lines[-1] += f" {part}"
    return " \\\n".join(lines)
