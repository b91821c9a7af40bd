"""Saved results. A result is reused only if everything that went into it is the same, the code included."""

import ast
import functools
import inspect
import json
import shutil
import sys
import uuid
from collections.abc import Mapping
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypedDict, TypeVar

from nanochat.common.files import base_dir, json_digest, write_text
from nanochat.common.runtime import Runtime
from nanochat.evals.results import ItemResult
from nanochat.objectives.protocol import Objective

T = TypeVar("T")

# The packages that evaluation never imports, so that editing them costs no saved result. All other code counts.
UNRELATED_PACKAGES = ("pipeline", "report", "serve", "train")
SAVE_EVERY_SECONDS = 20  # within a task


def scoring_code() -> list[Path]:
    """Every source file that could change a number."""
    package = Path(__file__).parents[1]
    paths = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in UNRELATED_PACKAGES]
    paths += (package.parent / "tasks").rglob("*.py")
    return sorted(paths)


@functools.cache
def code_digest() -> str:
    """People change this code. A number from before the change must not be passed off as one from after it."""
    return json_digest([_syntax(path) for path in scoring_code()])


def outside_code(kind: type[Objective]) -> list[str]:
    """The syntax of whatever an objective has outside this package, which `code_digest` does not cover."""
    paths: set[Path] = set()
    for ancestor in kind.__mro__:
        top_name = ancestor.__module__.partition(".")[0]
        if Objective not in ancestor.__mro__ or top_name == "nanochat":
            continue
        if top_name in sys.modules:
            paths.update(_source_files(sys.modules[top_name]))
        else:  # it was run from its path, and only its methods know that
            methods = filter(inspect.isfunction, vars(ancestor).values())
            paths.update(path for path in (Path(inspect.getfile(method)) for method in methods) if path.is_file())
    return [_syntax(path) for path in sorted(paths)]


def _source_files(module: ModuleType) -> list[Path]:
    """A whole package, or else a module and those that it imports from its own folder."""
    if hasattr(module, "__path__"):
        return [path for folder in module.__path__ for path in Path(folder).rglob("*.py")]
    file = getattr(module, "__file__", None)
    if file is None:  # as in a notebook
        return []
    finder = ModuleFinder([str(Path(file).parent)], excludes=["nanochat", "numpy", "torch"])
    finder.run_script(file)
    files = [vars(found)["__file__"] for found in finder.modules.values()]
    return [Path(name) for name in files if name and name.endswith(".py")]


def _syntax(path: Path) -> str:
    """A source file without what cannot change a number: its layout, comments and docstrings."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.dump(tree)


def try_to_write(path: Path, text: str) -> bool:
    """Whether it was written. A base directory that is read-only or full must not cost the user the result."""
    try:
        write_text(path, text)
    except OSError as error:
        _say_not_saved(base_dir(), error.strerror)
        return False
    return True


@functools.cache  # so that it is said once
def _say_not_saved(folder: Path, cause: str | None) -> None:
    notice = f"Note: results cannot be saved in {folder} ({cause}). To keep them, give --json with a path elsewhere."
    print(notice, file=sys.stderr)


def _try_to_write_json(path: Path, value: object) -> None:
    try_to_write(path, json.dumps(value, indent=2) + "\n")


def _read_json(path: Path) -> Any:
    """None for a file that is missing or damaged, as a copy that was cut short is. Its result is computed again."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


class Cost(TypedDict, total=False):
    """What computing a result took, if its maker says."""

    seconds: float
    input_tokens: int


class SavedResult(Generic[T]):
    """One result's file, named by a digest of `key`. All ranks make it together, and go by what rank 0 finds."""

    def __init__(self, key: Mapping[str, object], runtime: Runtime):
        self.key = {**key, "code": code_digest(), "device": runtime.device.type, "dtype": str(runtime.dtype)}
        self.runtime = runtime
        self.path = base_dir() / "base_eval" / "results" / f"{json_digest(self.key)[:24]}.json"
        found = _read_json(self.path) if runtime.rank == 0 and self.path.exists() else None
        contents = runtime.gather(found)[0] or {}
        self.value: T | None = contents.get("value")  # None until it has been computed
        self.cost: Cost = contents.get("cost", {})

    def save(self, value: T, cost: Cost | None = None) -> T:
        """Returns the value."""
        self.value = value
        self.cost = cost or {}
        if self.runtime.rank == 0:
            _try_to_write_json(self.path, {"key": self.key, "cost": self.cost, "value": value})
        return value


class PartialFile(TypedDict):
    """What one rank saves at a time."""

    ranks: int
    rank_seconds: float
    input_tokens: int
    results: dict[int, ItemResult]  # JSON turns these indices into strings


class PartialResults:
    """The items of an unfinished task, and what they cost. All ranks make it together.

    Each rank then saves on its own, a new file each time, so that no rank waits for another or overwrites its work.
    The files hold items by their index, so any number of ranks can go on from them.
    """

    def __init__(self, whole: SavedResult[list[ItemResult]]):
        """Reads what earlier runs saved towards `whole`."""
        self.runtime = whole.runtime
        self.folder = whole.path.with_suffix(".partial")

        # Ranks on other machines may see other files.
        visible_files = {path.name: _read_json(path) for path in self.folder.glob("*.json")}
        files: dict[str, PartialFile] = {}
        for rank_files in self.runtime.gather(visible_files):
            files |= {name: part for name, part in rank_files.items() if part}

        # These three are from earlier runs only.
        self.done: dict[int, ItemResult] = {}
        self.seconds = 0.0
        self.input_tokens = 0
        for part in files.values():
            self.done |= {int(index): result for index, result in part["results"].items()}
            self.seconds += part["rank_seconds"] / part["ranks"]
            self.input_tokens += part["input_tokens"]

        self._unsaved: dict[int, ItemResult] = {}
        self._unsaved_seconds = 0.0
        self._unsaved_tokens = 0

    def add(self, results: dict[int, ItemResult], seconds: float, input_tokens: int) -> None:
        """Take in some of this rank's results, with their cost, and save if that is due."""
        self._unsaved |= results
        self._unsaved_seconds += seconds
        self._unsaved_tokens += input_tokens
        if self._unsaved_seconds >= SAVE_EVERY_SECONDS:
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        part = PartialFile(
            ranks=self.runtime.world_size,
            rank_seconds=self._unsaved_seconds,
            input_tokens=self._unsaved_tokens,
            results=self._unsaved,
        )
        _try_to_write_json(self.folder / f"{uuid.uuid4().hex}.json", part)
        self._unsaved = {}
        self._unsaved_seconds = 0.0
        self._unsaved_tokens = 0

    def discard(self) -> None:
        """All ranks call this once the whole result is saved."""
        self.runtime.barrier()  # rank 0 has written it
        shutil.rmtree(self.folder, ignore_errors=True)  # another rank may be at it too


def _scores_dir(identity: str) -> Path:
    return base_dir() / "scores" / identity[:24]


def record(identity: str, kind: str, settings: object, result: Mapping[str, object]) -> None:
    """Keep a command's result under the model's identity, for its report and its model card.

    The kinds are "base", "chat" and "decoding", and "command" for how one of those was asked for. A result replaces
    an earlier one of the same kind and settings.
    """
    name = f"{kind}-{code_digest()[:12]}-{json_digest(settings)[:12]}.json"
    _try_to_write_json(_scores_dir(identity) / name, result)


def recorded(identity: str, kind: str) -> list[Any]:
    """What the present code has recorded, oldest first: each a BaseResult, a ChatResult or a RecordedDecoding."""
    paths = _scores_dir(identity).glob(f"{kind}-{code_digest()[:12]}-*.json")
    oldest_first = sorted(paths, key=lambda path: path.stat().st_mtime)
    return [result for result in map(_read_json, oldest_first) if result]
