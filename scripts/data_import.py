"""Turn your own text into the base directory's shards.

Takes text, Markdown, source code, JSONL, JSON, CSV, TSV and parquet files, compressed or not; folders of them; and
Hugging Face data sets, as hf:OWNER/NAME[:CONFIG[:SPLIT]]. An epoch of training serves all of the text once, at any
context.
"""

import functools
import itertools
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from nanochat.checkpoint import catalog
from nanochat.common import units
from nanochat.common.errors import command
from nanochat.common.flags import Parser, positive
from nanochat.data import importer, shards
from nanochat.data.importer import ImportCounts, SplitCounts
from nanochat.data.origin import Part
from nanochat.data.readers import Source
from nanochat.data.tokenizer import Tokenizer, check_vocab_size, tokenizer_path
from nanochat.train.conversion import shape_flags
from nanochat.train.plan import make_plan
from nanochat.train.settings import Settings
from scripts import base_train, tok_train

PRESETS = ["laptop", "gpu", "node"]  # whose epochs are estimated when no --config is given
SAMPLE_CHARS = 8_000_000  # to train a tokenizer on for that estimate, if there is none yet
SAMPLE_DOCUMENTS = 1000  # to measure its compression on
LISTED_STRAYS = 10


def build_parser() -> Parser:
    parser = Parser("data_import", __doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, folders and data sets")
    parser.add_argument("--text-field", default="text", help="the field or column that has the text")
    parser.add_argument("--max-chars", type=positive, default=6000, help="the longest piece that is shuffled")
    parser.add_argument("--max-documents", type=positive, help="stop after this many; by default read all")
    parser.add_argument("--weights", type=float, nargs="+", help="each PATH's share of the training text, as in 1 3")
    return parser


def print_counts(counts: ImportCounts, validation_shard: Source | None, mixture: list[Part]) -> None:
    print(f"Read {counts.documents} document(s), and skipped {counts.empty} of them as empty")
    if validation_shard:
        print(f"These are shards, so {validation_shard} is validation. Copies of its documents count as empty.")
    for name, split in (("train", counts.train), ("val", counts.val)):
        print(f"{name}: {split.pieces} pieces, {units.count(split.bytes)} bytes")
    if counts.leaked_bytes:
        print(f"Cut {units.count(counts.leaked_bytes)} bytes out of training, which were copies of validation's text")
    for part, repeats in zip(mixture, counts.repeats, strict=True):
        print(f"An epoch has the text of {part.name} {repeats:,.2f} time(s)")
    if not counts.whole_documents:
        print("There are too few documents to hold out whole ones, so validation has pieces of those trained on.")


def print_strays(strays: dict[Source, str]) -> None:
    if strays:
        print(f"Skipping {len(strays)} file(s) with no text to import:")
    for reason in itertools.islice(strays.values(), LISTED_STRAYS):
        print(f"  {reason}")


def estimate_tokens(train: SplitCounts, tokenizer: Tokenizer) -> float:
    """Of an epoch. They are counted in the last pieces, which a tokenizer of the first ones flatters least."""
    last_shard = shards.open_shard(shards.split_paths("train")[-1])
    sample: list[str] = []
    for group in reversed(range(last_shard.num_row_groups)):
        sample += shards.read_row_group(last_shard, group)
        if len(sample) >= SAMPLE_DOCUMENTS:
            break
    n_bytes = sum(len(text.encode()) for text in sample)
    n_tokens = sum(len(tokenizer.encode(text)) for text in sample)
    return train.bytes * n_tokens / n_bytes + train.pieces  # each has a BOS


def planned_tokens(config: str, assignments: list[str], objective: str, vocab_size: int) -> int:
    """How many base_train would train on."""
    parser = base_train.build_parser()
    args = parser.from_config(config, assignments, objective)
    if args.init_from:
        parser.set_defaults(**shape_flags(catalog.find(args.init_from, weights=False)))
        args = parser.from_config(config, assignments, objective)
    return make_plan(Settings.from_flags(args), vocab_size).tokens


def trial_tokenizers(configs: list[str], assignments: list[str]) -> Iterator[Tokenizer]:
    """For each config, about what tok_train would make. Those that read the same text share one training."""
    requests = [tok_train.build_parser().from_config(config, assignments) for config in configs]
    largest_vocab_size = max(asked.vocab_size for asked in requests)

    @functools.cache
    def train(max_chars: int, doc_cap: int) -> Tokenizer:
        return Tokenizer.train(tok_train.training_text(max_chars, doc_cap), largest_vocab_size)

    for asked in requests:
        check_vocab_size(asked.vocab_size)
        yield train(min(asked.max_chars, SAMPLE_CHARS), asked.doc_cap).truncated(asked.vocab_size)


def print_epochs(train: SplitCounts, configs: list[str], assignments: list[str]) -> None:
    """How often a run of each config would see the text. Compression depends on the script, so it is measured."""
    has_tokenizer = tokenizer_path().exists()
    tokenizers = itertools.repeat(Tokenizer.load()) if has_tokenizer else trial_tokenizers(configs, assignments)
    for config, tokenizer in zip(configs, tokenizers, strict=False):
        print_estimate(estimate_tokens(train, tokenizer), tokenizer.vocab_size, config, assignments)


def print_estimate(train_tokens: float, vocab_size: int, config: str, assignments: list[str]) -> None:
    ar_epochs = planned_tokens(config, assignments, "ar", vocab_size) / train_tokens
    diffusion_epochs = planned_tokens(config, assignments, "diffusion", vocab_size) / train_tokens
    print(
        f"{config}: an estimated {units.count(train_tokens)} training tokens, "
        f"for about {ar_epochs:,.2f} epochs of AR and {diffusion_epochs:,.2f} of diffusion"
    )


@contextmanager
def stopping_in_good_order() -> Iterator[None]:
    """SIGTERM acts as Ctrl+C does, so that the scratch folder is removed."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@command
def main(argv: list[str] | None) -> None:
    """Import, unless these very sources are there already, and say what came of it."""
    args = build_parser().parse(argv)
    sources, others = importer.list_sources(args.paths)
    mixture = importer.list_parts(args.paths, args.weights)
    origin = importer.describe(sources, args.text_field, args.max_chars, args.max_documents, mixture)
    if importer.is_imported(origin):
        print(f"This text is already in {shards.read_dir()}")
        return
    if others:
        print(f"Skipping {len(others)} file(s) of other kinds, such as {others[0]}")
    strays = importer.find_strays(sources, args.paths, args.text_field)
    print_strays(strays)
    with stopping_in_good_order():
        counts = importer.import_sources(sources, args.text_field, args.max_chars, args.max_documents, mixture, strays)
    read = [source for source in sources if source not in strays]
    print_counts(counts, None if mixture else importer.validation_shard(read), mixture)
    print(f"Written to {shards.write_dir()}")
    print_epochs(counts.train, [args.config] if args.config else PRESETS, args.set)


if __name__ == "__main__":
    main()
