"""Byte-level BPE: trained by rustbpe, applied by tiktoken, stored as nanochat stores it."""

import hashlib
import io
import json
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tiktoken
import torch

from nanochat.common.errors import UserError
from nanochat.common.files import atomic, base_dir

# GPT-4's pattern, but with numbers in groups of up to two digits, as in nanochat. No token crosses these splits.
SPLIT_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
SPECIAL_TOKENS = (
    "bos",
    "user_start",
    "user_end",
    "assistant_start",
    "assistant_end",
    "python_start",
    "python_end",
    "output_start",
    "output_end",
)
MIN_VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
# tiktoken's matcher overflows its stack on a million spaces in a row, so text is cut after a blank stretch this long.
BLANK_CHARS = 100_000


def tokenizer_path() -> Path:
    return base_dir() / "tokenizer" / "tokenizer.pkl"


def _path_by_digest(digest: str) -> Path:
    """For the tokenizers of runs that started from a model with another one than the base directory's."""
    return tokenizer_path().with_name(f"{digest}.pkl")


def check_vocab_size(vocab_size: int) -> None:
    if vocab_size < MIN_VOCAB_SIZE:
        raise UserError(f"--vocab-size must be at least {MIN_VOCAB_SIZE}: the 256 bytes and the special tokens.")


def asked_path() -> Path:
    """Where tok_train notes its flags and its text. Too little text gives fewer tokens than --vocab-size asked for."""
    return tokenizer_path().with_name("asked.json")


@dataclass(frozen=True)
class Asked:
    """The fields are the keys of asked.json. Those with a default may be missing from the file."""

    vocab_size: int
    sha256: str  # of the tokenizer
    doc_cap: int | None = None
    max_chars: int | None = None
    shards: list[str] | None = None  # the names of the downloaded shards that were read. None for all of an import's.
    text_digest: str | None = None  # `shards.digest` of those


def read_asked() -> Asked | None:
    """What is behind the present tokenizer, if tok_train made it."""
    stored = json.loads(asked_path().read_bytes()) if asked_path().exists() else {}
    if stored.get("sha256") != Tokenizer.load().digest:
        return None
    return Asked(**stored)


def asked_vocab_size() -> int | None:
    asked = read_asked()
    return asked.vocab_size if asked else None


class _StoredEncoding:
    """The arguments of tiktoken's Encoding. That class would take a string in their place as one to download."""

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


class _EncodingUnpickler(pickle.Unpickler):
    """A pickle can name any function to call. This one may name tiktoken's Encoding and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("tiktoken.core", "Encoding"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return _StoredEncoding


class Tokenizer:
    """The ids are the 256 bytes, then the merges, and last the SPECIAL_TOKENS."""

    def __init__(self, encoding: tiktoken.Encoding):
        self.encoding = encoding
        self.vocab_size = encoding.n_vocab
        self.special = {name: encoding.encode_single_token(f"<|{name}|>") for name in SPECIAL_TOKENS}
        self.bos = self.special["bos"]

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """The result is smaller than `vocab_size` if the text runs out of pairs to merge."""
        import rustbpe

        trainer = rustbpe.Tokenizer()
        trainer.train_from_iterator(iter(texts), vocab_size - len(SPECIAL_TOKENS), pattern=SPLIT_PATTERN)
        return cls._from_ranks({bytes(token): rank for token, rank in trainer.get_mergeable_ranks()})

    def truncated(self, vocab_size: int) -> "Tokenizer":
        """What training on the same text gives for a smaller vocabulary: BPE adds its merges one after another."""
        n_ordinary = min(vocab_size, self.vocab_size) - len(SPECIAL_TOKENS)
        tokens = self.encoding.decode_tokens_bytes(range(n_ordinary))
        return self._from_ranks({token: rank for rank, token in enumerate(tokens)})

    @classmethod
    def _from_ranks(cls, ranks: dict[bytes, int]) -> "Tokenizer":
        special = {f"<|{name}|>": len(ranks) + i for i, name in enumerate(SPECIAL_TOKENS)}
        return cls(tiktoken.Encoding("rustbpe", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=special))

    @classmethod
    def load(cls, digest: str | None = None) -> "Tokenizer":
        """The base directory's own, unless `keep` has put one with this digest beside it."""
        if digest and _path_by_digest(digest).exists():
            return cls.read(_path_by_digest(digest), "Restore it")
        path = tokenizer_path()
        if not path.exists():
            raise UserError(
                f"There is no tokenizer at {path}. Train one with `python -m scripts.tok_train`, "
                "or set NANOCHAT_BASE_DIR to the folder that has yours."
            )
        return cls.read(path, "Restore it, or run tok_train")

    @classmethod
    def read(cls, path: Path, advice: str) -> "Tokenizer":
        """From nanochat's pickle, without running any code of it. `advice` is for one that is damaged."""
        try:
            with path.open("rb") as file:
                stored = _EncodingUnpickler(file).load()
            return cls(tiktoken.Encoding(**stored.arguments))
        except (pickle.UnpicklingError, EOFError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not a nanochat tokenizer ({error}). {advice}.") from error

    def keep(self) -> None:
        """See to it that `load(self.digest)` finds it. It becomes the base directory's own only if that has none."""
        if not tokenizer_path().exists():
            self.save()
        elif Tokenizer.load(self.digest).digest != self.digest:
            with atomic(_path_by_digest(self.digest)) as path:
                path.write_bytes(pickle.dumps(self.encoding))

    def save(self) -> None:
        """nanochat reads token_bytes.pt for its bits per byte, so that is written too."""
        token_bytes = io.BytesIO()  # given a file, torch reports a full disk as a RuntimeError with no cause
        torch.save(self.token_bytes, token_bytes)
        with atomic(tokenizer_path().with_name("token_bytes.pt")) as path:
            path.write_bytes(token_bytes.getvalue())
        with atomic(tokenizer_path()) as path:
            path.write_bytes(pickle.dumps(self.encoding))

    def to_json(self) -> dict[str, Any]:
        """For an export, which holds no pickle."""
        ordinary = self.encoding.decode_tokens_bytes(range(self.vocab_size - len(SPECIAL_TOKENS)))
        return {
            "pattern": self.encoding._pat_str,
            "special": {f"<|{name}|>": token for name, token in self.special.items()},
            "tokens_hex": [token.hex() for token in ordinary],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Tokenizer":
        ranks = {bytes.fromhex(token): rank for rank, token in enumerate(data["tokens_hex"])}
        encoding = tiktoken.Encoding(
            "rustbpe", pat_str=data["pattern"], mergeable_ranks=ranks, special_tokens=data["special"]
        )
        return cls(encoding)

    def encode(self, text: str) -> list[int]:
        """Spellings of special tokens are ordinary text here."""
        tokens = []
        start = 0
        for end in range(BLANK_CHARS, len(text), BLANK_CHARS):
            if text[end - BLANK_CHARS : end].isspace():
                tokens += self.encoding.encode_ordinary(text[start:end])
                start = end
        return tokens + self.encoding.encode_ordinary(text[start:])

    def encode_document(self, text: str) -> list[int]:
        return [self.bos, *self.encode(text)]

    def decode(self, tokens: Iterable[int]) -> str:
        return self.encoding.decode(list(tokens))

    @cached_property
    def token_bytes(self) -> torch.Tensor:
        """(V,) the raw length of each token, and 0 for special ones."""
        lengths = [len(self.encoding.decode_single_token_bytes(token)) for token in range(self.vocab_size)]
        token_bytes = torch.tensor(lengths, dtype=torch.int32)
        token_bytes[list(self.special.values())] = 0
        return token_bytes

    @cached_property
    def digest(self) -> str:
        """Identifies what the tokenizer does, however its file was pickled."""
        tokens = self.encoding.decode_tokens_bytes(range(self.vocab_size))
        lines = [self.encoding._pat_str] + [token.hex() for token in tokens]
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()
