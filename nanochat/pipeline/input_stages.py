"""The stages before any model is trained: every download, the text and the tokenizer."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch

from nanochat import dataset
from nanochat.checkpoint import catalog
from nanochat.common.errors import UserError
from nanochat.common.files import base_dir, json_digest
from nanochat.common.runtime import Runtime
from nanochat.data import importer, readers, shards, world, world_chat, world_tasks
from nanochat.data.tokenizer import Tokenizer, read_asked, tokenizer_path
from nanochat.evals import bundle
from nanochat.evals.hf import HuggingFaceModel
from nanochat.model import backends
from nanochat.pipeline import costs, sizes
from nanochat.pipeline.setup import WORLD_SEED, SpeedrunSetup, demo_bundle_dir
from nanochat.pipeline.stage import Stage, Work, python

TOKENIZER_SHARDS = 8  # what nanochat's speedrun trains its tokenizer on
COMPRESSION = 3  # bytes of text for each byte of a compressed file, a shard included
CHAT_GROWTH = 2  # bytes on disk for each byte downloaded, at most: our copy may be compressed less than the hub's
IMPORTED_BYTES_PER_SECOND = 10e6
TOKENIZER_CHARS_PER_SECOND = 15e6


def demo_chat_dir() -> Path:
    return base_dir() / "demo_chat"


def task_stages(setup: SpeedrunSetup, bundle_paths: set[str | None]) -> list[Stage]:
    """For the bundles that later stages open. None stands for CORE's own."""
    stages = []
    if str(demo_bundle_dir()) in bundle_paths:
        write = partial(world_tasks.write_bundle, demo_bundle_dir(), WORLD_SEED)
        stages.append(Stage("Write the demo's tasks", action=write))
    if None in bundle_paths:
        stage = Stage(
            "Download the CORE tasks",
            done=bundle.download_dir().exists(),
            action=bundle.download,
            work=[costs.downloading(sizes.BUNDLE_BYTES)],
            download=sizes.BUNDLE_BYTES,
            disk=sizes.UNPACKED_BUNDLE_BYTES,
        )
        stages.append(stage)
    return stages


def reference_model_stages(paths: list[str]) -> list[Stage]:
    """For the Hugging Face models of the table. Loading one downloads it."""
    return [
        Stage(f"Fetch {path}", "its size is not in this budget", action=partial(HuggingFaceModel, path, Runtime()))
        for path in paths
    ]


def kernel_stages(setup: SpeedrunSetup) -> list[Stage]:
    """FlashAttention 3 comes from the Hugging Face hub. Training can do without it, so a failure is only reported."""
    machine = setup.machine
    if not backends.wants_flash3(torch.device(machine.kind if machine.is_here else "cpu"), machine.dtype):
        return []

    def fetch() -> None:
        failure = backends.failure_of(backends.load_flash3)
        if failure:
            print(f"FlashAttention 3 could not be fetched ({failure}). Training will try again, or use other kernels.")

    return [Stage("Fetch FlashAttention 3", "its size is not in this budget", action=fetch)]


def chat_set_stages(setup: SpeedrunSetup, chat_sets: set[tuple[str, str]]) -> list[Stage]:
    """For these public sets, by task and split."""
    if not chat_sets:
        return []
    missing = [key for key in sorted(chat_sets) if not setup.commands.has_chat_set(*key)]
    size = sum(sizes.CHAT_SETS[key].download_bytes for key in missing)

    def download() -> None:
        for task, split in missing:
            setup.commands.download_chat_set(task, split)

    stage = Stage(
        "Download the chat data",
        ", ".join(sorted({task for task, _ in chat_sets})),
        done=not missing,
        action=download,
        work=[costs.downloading(size)],
        download=size,
        disk=CHAT_GROWTH * size,
    )
    return [stage]


def demo_chat_stage(count: int) -> Stage:
    write = partial(world_chat.write_files, demo_chat_dir(), count, WORLD_SEED)
    return Stage(f"Generate {count} conversations", action=write)


def parent_stages(setup: SpeedrunSetup) -> list[Stage]:
    """For a parent that brings its own tokenizer. That one replaces none: see `Tokenizer.keep`."""
    parent = setup.parent
    if parent is None or not parent.saved.stands_alone:
        return []
    size = parent.saved.bytes_to_download
    tokenizer = parent.saved.tokenizer()

    def fetch() -> None:
        catalog.find(parent.name, quiet=True)
        tokenizer.keep()

    has_tokenizer = tokenizer_path().exists() and Tokenizer.load(tokenizer.digest).digest == tokenizer.digest
    stage = Stage(
        f"Fetch {parent.saved.tag}",
        f"its weights, and its tokenizer of {tokenizer.vocab_size} tokens",
        done=has_tokenizer and not size,
        action=fetch,
        work=[costs.downloading(size)],
        download=size,
        disk=size,
    )
    return [stage]


def text_stages(setup: SpeedrunSetup) -> list[Stage]:
    """The shards, with the tokenizer as soon as it has its text."""
    if setup.request.data:
        return _imported_text(setup, setup.request.data)
    if setup.request.generates_text:
        return _generated_text(setup)
    if shards.read_dir() != shards.write_dir():
        present = Stage(f"Use the shards in {shards.read_dir()}", done=True)
        return [present, *_tokenizer(setup, len(shards.all_paths()) * sizes.SHARD_CHARS)]
    return _climbmix(setup)


def _imported_text(setup: SpeedrunSetup, paths: list[str]) -> list[Stage]:
    """The import of the user's own text, and the tokenizer. The text's size is guessed from its files'."""
    request = setup.request
    flags = request.config_flags("data_import", "tok_train", "base_train")  # it reports the epochs of the run
    if setup.parent:  # whose run is not the preset's
        plan = setup.models[0].plan
        flags.append(f"--set=base_train.total-batch-size={plan.batch_size}")
        flags += [f"--set=base_train.{name}.num-iterations={plan.steps}" for name in ("ar", "diffusion")]
    if request.text_field:
        flags.append(f"--text-field={request.text_field}")
    flags += paths
    options = setup.parse("data_import", flags)
    sources, _ = importer.list_sources(paths)
    mixture = importer.list_parts(paths, options.weights)
    origin = importer.describe(sources, options.text_field, options.max_chars, options.max_documents, mixture)
    files = [source for source in sources if isinstance(source, Path)]
    text_bytes = sum(map(_text_bytes, files))
    stage = Stage(
        f"Import {len(sources)} file(s)",
        "the size of an hf: data set is not in this budget" if len(files) < len(sources) else "",
        done=importer.is_imported(origin),
        command=python("data_import", *flags),
        work=[costs.starting(setup.machine), Work("import", text_bytes, text_bytes / IMPORTED_BYTES_PER_SECOND)],
        disk=text_bytes / COMPRESSION,
        temporary_disk=text_bytes,  # it is shuffled on disk
    )
    return [stage, *_tokenizer(setup, text_bytes)]


def _text_bytes(path: Path) -> float:
    is_compressed = path.suffix.lower() in (".parquet", *readers.COMPRESSIONS)
    return path.stat().st_size * (COMPRESSION if is_compressed else 1)


def _generated_text(setup: SpeedrunSetup) -> list[Stage]:
    max_chars = setup.parse("data_import", [*setup.request.config_flags("data_import"), "-"]).max_chars
    documents = list(world.documents(setup.request.world_documents, WORLD_SEED))
    origin = {"world": json_digest(documents), "max_chars": max_chars}
    text_bytes = sum(map(len, documents))
    stage = Stage(
        f"Generate {len(documents)} documents",
        "of the demo's world",
        done=importer.is_imported(origin),
        action=partial(importer.import_documents, documents, max_chars, origin),
        work=[Work("import", text_bytes, text_bytes / IMPORTED_BYTES_PER_SECOND)],
        disk=text_bytes / COMPRESSION,
    )
    return [stage, *_tokenizer(setup, text_bytes)]


def _climbmix(setup: SpeedrunSetup) -> list[Stage]:
    total = setup.parse("dataset", setup.request.config_flags("dataset")).num_files
    first = total if 0 < total <= TOKENIZER_SHARDS else TOKENIZER_SHARDS
    missing_first = len(dataset.missing_shards(first))
    stages = [_shard_download(setup, first, missing_first), *_tokenizer(setup, first * sizes.SHARD_CHARS)]
    if total != first:
        missing_rest = len(dataset.missing_shards(total)) - missing_first
        stages.append(_shard_download(setup, total, missing_rest, needed_to_rehearse=False))
    return stages


def _shard_download(setup: SpeedrunSetup, num_files: int, missing: int, needed_to_rehearse: bool = True) -> Stage:
    size = missing * sizes.SHARD_BYTES
    return Stage(
        f"Download {num_files if num_files > 0 else 'all'} shard(s) of ClimbMix",
        done=missing == 0,
        command=python("dataset", *setup.request.config_flags("dataset"), f"--num-files={num_files}"),
        work=[costs.starting(setup.machine), costs.downloading(size)],
        download=size,
        disk=size,
        needed_to_rehearse=needed_to_rehearse,
    )


def has_shards(names: Iterable[str]) -> bool:
    """Whether the text is there to be compared with these shards: any import, or all of these downloads."""
    present = {path.name for path in shards.all_paths()}
    is_imported = shards.read_origin(shards.read_dir()) is not None
    return len(present) > 1 and (is_imported or present >= set(names))


def _refuse_other_tokenizer(doc_cap: int, max_chars: int) -> None:
    """One that tok_train has no record of, such as nanochat's own, is taken as it is."""
    asked = read_asked()
    if asked is None or asked.text_digest is None:
        return
    if (asked.doc_cap, asked.max_chars) != (doc_cap, max_chars):
        difference = f"with doc-cap {asked.doc_cap} and max-chars {asked.max_chars}, not {doc_cap} and {max_chars}"
    elif has_shards(asked.shards or []) and asked.text_digest != shards.digest(asked.shards):
        difference = f"on other text than is now in {shards.read_dir()}"
    else:
        return
    raise UserError(
        f"{tokenizer_path()} was trained {difference}. It is never overwritten: set NANOCHAT_BASE_DIR to a new folder."
    )


def _tokenizer(setup: SpeedrunSetup, text_chars: float) -> list[Stage]:
    """A conversion trains none."""
    if setup.parent:
        return []
    flags = setup.request.config_flags("tok_train")
    options = setup.parse("tok_train", flags)
    if setup.tokenizer:
        _refuse_other_tokenizer(options.doc_cap, options.max_chars)
    chars = min(text_chars, options.max_chars)
    stage = Stage(
        "Train the tokenizer",
        f"{setup.models[0].plan.config.vocab_size} tokens",
        done=setup.tokenizer is not None,
        command=python("tok_train", *flags),
        work=[costs.starting(setup.machine), Work("tokenizer", chars, chars / TOKENIZER_CHARS_PER_SECOND)],
    )
    return [stage]
