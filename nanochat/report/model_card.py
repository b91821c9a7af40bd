"""The README of an exported model: what it is, how to load it, and every score measured on it."""

from huggingface_hub import ModelCardData

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common import provenance
from nanochat.evals import evaluated_model, store
from nanochat.report import chat_table, comparison, glossary
from nanochat.report.rendering import render
from nanochat.report.table import Table


def model_card(checkpoint: Checkpoint) -> str:
    commit = provenance.commit()
    return render(
        "model_card.md",
        metadata=_hub_metadata(checkpoint),
        commit=None if commit == provenance.NO_COMMIT else commit,
        method=glossary.method_of(checkpoint.objective),
        bpb_definition=glossary.BPB,
        has_bpb=any("bpb" in result for result in store.recorded(evaluated_model.identity(checkpoint), "base")),
        checkpoint=checkpoint,
        config=checkpoint.config,
        objective_title=evaluated_model.title(checkpoint),
        facts=evaluated_model.facts_of(checkpoint),
        tables=_score_tables(checkpoint),
    )


def _hub_metadata(checkpoint: Checkpoint) -> str:
    """As YAML. Only the author knows the licence, the language and the data, so it claims none of them."""
    tags = ["nanochat", "autoregressive" if glossary.is_autoregressive(checkpoint.objective) else "diffusion-lm"]
    if checkpoint.source != "base":
        tags.append("conversational")
    return ModelCardData(library_name="nanochat-diffusion", pipeline_tag="text-generation", tags=tags).to_yaml()


def _score_tables(checkpoint: Checkpoint) -> list[Table]:
    """All that base_eval, compare and chat_eval have measured on these very weights."""
    identity = evaluated_model.identity(checkpoint)
    tables = [comparison.table_of_one(checkpoint.tag, result) for result in store.recorded(identity, "base")]
    chat_columns = [(checkpoint.tag, result) for result in store.recorded(identity, "chat")]
    if chat_columns:
        tables.append(chat_table.make_table(chat_columns))
    return tables
