"""The commands that make a base directory's text and tokenizer, worked out from what was stored with them."""

import os
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from nanochat import dataset
from nanochat.common import units
from nanochat.common.invocation import Arguments, Config, Invocation
from nanochat.data import shards
from nanochat.data.origin import Origin
from nanochat.data.tokenizer import Asked, read_asked, tokenizer_path
from nanochat.report.portable import WORK_DIR, Inputs


class Steps(NamedTuple):
    commands: list[str]
    notes: list[str]  # on what was not recorded


def is_generated() -> bool:
    """Whether the text is the demo's, which only a speedrun makes."""
    stored = shards.read_origin(shards.read_dir())
    return stored is not None and "world" in stored["origin"]


def demo_speedrun() -> Invocation:
    """For generated text whose speedrun is not on record: one that makes the same text, and as few models as it can."""
    stored = shards.read_origin(shards.read_dir())
    assert stored
    assignments = [f"data_import.max-chars={stored['origin']['max_chars']}"]
    asked = _asked()
    if asked:
        assignments += [f"tok_train.{flag.removeprefix('--')}={value}" for flag, [value] in _flags_of(asked).items()]
    assignments += ["base_train.num-iterations=1", "base_train.model-tag=throwaway", "chat_sft.num-iterations=1"]
    arguments = {"--objectives": ["ar"], "--world-documents": [str(stored["counts"]["documents"])]}
    config = Config(preset="demo", files=[], assignments=assignments)
    return Invocation(command="speedrun", arguments=arguments, config=config)


def steps(inputs: Inputs, tokenizer_comes_with_a_model: bool) -> Steps:
    """For text that was downloaded or imported."""
    commands = _text(inputs)
    notes = []
    if _import_origin() and shards.packing() != shards.WHOLE:
        notes.append("An earlier release imported the text. A new import trains on more of it, so figures will differ.")
    asked = _asked()
    if asked is None:
        if tokenizer_path().exists() and not tokenizer_comes_with_a_model:
            commands.append(_copy_of_tokenizer(inputs))
        return Steps(commands, notes)

    if asked.doc_cap is None:
        notes.append("Of tok_train's flags, only --vocab-size was recorded.")
    training = inputs.shell(Invocation(command="tok_train", arguments=_flags_of(asked)))
    if asked.shards and _is_climbmix() and len(asked.shards) < len(shards.split_paths("train")):
        # With the later shards already there, it might read more text.
        return Steps([f"nanochat dataset --num-files={len(asked.shards)}", training, *commands], notes)
    return Steps([*commands, training], notes)


def copy_into_base_dir(inputs: Inputs, folder: Path, place: str, what: str) -> str:
    """For something that no command can make again. `place` is its path within the base directory."""
    source = shlex.quote(inputs.place(str(folder), what))
    target = shlex.quote(f"{WORK_DIR}/{place}")
    return f"mkdir -p {target} && cp -R {source}/. {target}"


def _asked() -> Asked | None:
    return read_asked() if tokenizer_path().exists() else None


def _flags_of(asked: Asked) -> Arguments:
    values = {"--vocab-size": asked.vocab_size, "--doc-cap": asked.doc_cap, "--max-chars": asked.max_chars}
    return {flag: [str(value)] for flag, value in values.items() if value is not None}


def _copy_of_tokenizer(inputs: Inputs) -> str:
    return copy_into_base_dir(inputs, tokenizer_path().parent, "tokenizer", "the tokenizer's folder")


def _import_origin() -> Origin | None:
    stored = shards.read_origin(shards.read_dir())
    return stored["origin"] if stored and "files" in stored["origin"] else None


def _is_climbmix() -> bool:
    names = [path.name for path in shards.all_paths()]
    numbers = [*range(len(names) - 1), dataset.VALIDATION_SHARD]
    return shards.read_dir() == shards.write_dir() and names == [shards.shard_name(number) for number in numbers]


def _text(inputs: Inputs) -> list[str]:
    folder = shards.read_dir()
    origin = _import_origin()
    if origin:
        return [_import(inputs, origin)]
    if _is_climbmix():
        return [f"nanochat dataset --num-files={len(shards.split_paths('train'))}"]
    if shards.all_paths():
        return [copy_into_base_dir(inputs, folder, folder.name, "the folder of shards")]
    return []


def _import(inputs: Inputs, origin: Origin) -> str:
    """An import records each file that it read, and not the folders that were typed."""
    if origin.get("weights") and origin.get("parts"):
        part_of = list(zip(origin["files"], origin["parts"], strict=True))
        parts = [[entry for entry, part in part_of if part == index] for index in range(len(origin["weights"]))]
        paths = [_one_path(inputs, entries) for entries in parts]
    else:
        files = [entry for entry in origin["files"] if not isinstance(entry, str)]
        data_sets = [entry for entry in origin["files"] if isinstance(entry, str)]
        in_a_folders_order = files == sorted(files, key=lambda entry: Path(entry[0]))
        groups = [files] if files and in_a_folders_order else [[entry] for entry in files]
        paths = [_one_path(inputs, entries) for entries in groups] + data_sets
    arguments = {"paths": paths, "--text-field": [origin["text_field"]], "--max-chars": [str(origin["max_chars"])]}
    if origin["max_documents"]:
        arguments["--max-documents"] = [str(origin["max_documents"])]
    if origin.get("weights"):
        arguments["--weights"] = [str(weight) for weight in origin["weights"]]
    return inputs.shell(Invocation(command="data_import", arguments=arguments))


def _one_path(inputs: Inputs, entries: list[Any]) -> str:
    """Each entry is a data set's name, or a file's path, size and time."""
    if isinstance(entries[0], str):
        return entries[0]
    size = units.size(sum(entry[1] for entry in entries))
    paths = [entry[0] for entry in entries]
    if len(paths) == 1:
        return inputs.place(paths[0], f"the text, {size}")
    folder = os.path.commonpath(paths)
    listing = f"{Path(paths[0]).name} to {Path(paths[-1]).name}"
    return inputs.place(folder, f"a folder with the text alone: {len(paths)} files, {listing}, {size}", name="text")
