"""Where in the text a run of pretraining starts, and in which order it reads."""

from typing import NamedTuple

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.checkpoint.meta import DataState
from nanochat.common.runtime import Runtime
from nanochat.data import shards
from nanochat.data.limited import LimitedLoader, first_documents
from nanochat.data.loader import Loader, Position
from nanochat.data.tokenizer import Tokenizer
from nanochat.train import resume
from nanochat.train.plan import Plan
from nanochat.train.settings import DEFAULT_SEED, Settings


class DataStart(NamedTuple):
    seed: int | None  # of the order. None is the order of the shards, which is nanochat's.
    after: Position | None = None  # good to a row group, which is all that nanochat's checkpoints say
    states: tuple[DataState, ...] = ()  # the exact state of each earlier rank's loader, if there is one
    epochs_known: bool = True  # whether the count of documents served goes back to the first
    tokens_served: int = 0  # for limited data, where it says all that the three above do


def from_the_beginning(plan: Plan) -> DataStart:
    seed = plan.settings.seed
    keeps_nanochats_order = seed == DEFAULT_SEED and not plan.unique_tokens
    return DataStart(None if keeps_nanochats_order else seed)


def resumed(saved: Checkpoint, settings: Settings) -> DataStart:
    """In the order that the run began with. A checkpoint that names none read the shards as they lie."""
    seed = saved.meta.get("data_seed")
    if "unique_tokens" in saved.meta:
        return DataStart(seed, tokens_served=saved.meta["tokens_served"])
    after = Position(**saved.meta["dataloader_state_dict"])
    states = tuple(resume.data_states(saved, settings))
    return DataStart(seed, after, states, epochs_known=saved.meta.get("epochs") is not None)


def after_parent(parent: Checkpoint, plan: Plan, fingerprint: dict[str, int]) -> DataStart:
    """A converted model reads on from where its parent stopped, if the text is the same.

    It takes the parent's order too, whatever its own seed. In another order it would meet the parent's text again.
    """
    if "shards" not in parent.meta and (parent.stands_alone or parent.is_of_earlier_nanochat):
        return from_the_beginning(plan)  # its place is one in some other text
    same_shards = not shards.changes(parent.meta.get("shards", {}), fingerprint)
    same_text = same_shards and parent.meta.get("unique_tokens") == plan.unique_tokens
    seed = parent.meta.get("data_seed")
    if same_text and plan.unique_tokens:
        return DataStart(seed, tokens_served=parent.meta["tokens_served"])
    if not same_text or "dataloader_state_dict" not in parent.meta:
        return from_the_beginning(plan)
    after = Position(**parent.meta["dataloader_state_dict"])
    # A loader's pool holds documents that are cut to its context.
    states = tuple(parent.data_states()) if parent.config.sequence_len == plan.settings.max_seq_len else ()
    return DataStart(seed, after, states, epochs_known=bool(states) and parent.meta["epochs"] is not None)


def make_loader(start: DataStart, plan: Plan, tokenizer: Tokenizer, runtime: Runtime) -> Loader | LimitedLoader:
    n_rows = plan.settings.device_batch_size
    length = plan.settings.max_seq_len
    rank = runtime.rank
    if plan.unique_tokens:
        assert start.seed is not None
        documents = first_documents(tokenizer, plan.unique_tokens)
        return LimitedLoader(documents, n_rows, length, start.seed, rank, runtime.world_size, start.tokens_served)
    loader = Loader(tokenizer, "train", n_rows, length, rank, runtime.world_size, start.after, start.seed)
    if start.states:
        loader.restore(list(start.states))
    return loader
