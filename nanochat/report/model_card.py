"""The README of an exported model: what it is, how to load it, and every score measured on it."""

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.evals import evaluated_model, store
from nanochat.report import chat_table, comparison
from nanochat.report.rendering import render
from nanochat.report.table import Table


def model_card(checkpoint: Checkpoint) -> str:
    return render(
        "model_card.md",
        checkpoint=checkpoint,
        config=checkpoint.config,
        objective_title=evaluated_model.title(checkpoint),
        facts=evaluated_model.facts_of(checkpoint),
        tables=_score_tables(checkpoint),
    )


def _score_tables(checkpoint: Checkpoint) -> list[Table]:
    """All that base_eval, compare and chat_eval have measured on these very weights."""
    identity = evaluated_model.identity(checkpoint)
    tables = [comparison.table_of_one(checkpoint.tag, result) for result in store.recorded(identity, "base")]
    chat_columns = [(checkpoint.tag, result) for result in store.recorded(identity, "chat")]
    if chat_columns:
        tables.append(chat_table.make_table(chat_columns))
    return tables
