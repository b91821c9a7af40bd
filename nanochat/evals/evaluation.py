"""The bpb and the task scores of one model, for base_eval and compare.

Making an `Evaluation` only looks up what is saved already. `cost.estimate` says what the rest will take, and `run`
does it. All ranks do each of these together.
"""

import time
import zlib
from typing import TypedDict

import numpy as np
from torch import Tensor

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.files import json_digest
from nanochat.common.runtime import Runtime
from nanochat.data import shards
from nanochat.data.loader import check_shards
from nanochat.evals import bpb, core, one_pass, store, support
from nanochat.evals.bundle import Bundle
from nanochat.evals.core import CoreTask
from nanochat.evals.evaluated_model import EvaluatedModel, identity
from nanochat.evals.progress import progress_bar
from nanochat.evals.results import BaseResult, BpbResult, CoreResult, ItemResult, TaskResult
from nanochat.evals.settings import EvalSettings
from nanochat.evals.store import Cost, PartialResults, SavedResult
from nanochat.inference.scoring import Scoring

SPLITS = ("train", "val")
STRIDE = 4  # tokens a pass, for `chain_4`


class SavedBpb(TypedDict):
    result: BpbResult
    positions: bpb.PositionBits | None  # behind the result's `chain`; JSON turns it into a list


class BpbEvaluation:
    """One model's bits per byte."""

    def __init__(self, evaluated: EvaluatedModel, settings: EvalSettings, runtime: Runtime):
        """Checks that the shards and the budget are enough, and looks for a saved result."""
        assert evaluated.model and evaluated.tokenizer
        self.name = evaluated.name
        self.model = evaluated.model
        self.tokenizer = evaluated.tokenizer
        self.context = evaluated.facts["context"]
        self.settings = settings
        self.runtime = runtime

        batch_size = settings.device_batch_size
        ranks = runtime.world_size
        n_batches = bpb.count_batches(settings.bpb_tokens, batch_size, self.context, ranks, settings.bpb_tokens_flag)
        self.n_tokens = n_batches * batch_size * self.context * ranks  # of each split
        self.stops_after_one_pass = settings.split_tokens is None
        for split in SPLITS:
            check_shards(split, ranks)
        key = {
            "model": evaluated.digest,
            "shards": shards.digest(),
            "origin": shards.read_origin(shards.read_dir()),
            "context": self.context,
            "tokens": self.n_tokens,
            "one_pass": batch_size if self.stops_after_one_pass else None,  # which decides the rows that are left over
            "ranks": ranks,
            "positions": settings.chain_positions,
        }
        self.saved: SavedResult[SavedBpb] = SavedResult(key, runtime)
        if not self.model.objective.supports("scoring"):
            runtime.print(support.left_out(self.name, "scoring", "the left-to-right bpb"))

    def run(self) -> BpbResult:
        saved = self.saved.value or self.saved.save(self._measure())
        return saved["result"]

    def expected_tokens(self) -> int:
        """Of each split, roughly, before any rows are read."""
        if self.stops_after_one_pass:
            return min(self.n_tokens, one_pass.estimate_tokens(self.tokenizer, "val"))
        return self.n_tokens

    def _read_rows(self, split: str, n_tokens: int, batch_size: int) -> Tensor:
        if self.stops_after_one_pass:
            n_batches = n_tokens // (batch_size * self.context * self.runtime.world_size)
            return one_pass.read_rows(self.tokenizer, split, n_batches, batch_size, self.context, self.runtime)
        return bpb.read_rows(self.tokenizer, split, n_tokens, batch_size, self.context, self.runtime, "--split-tokens")

    def _measure(self) -> SavedBpb:
        """By the objective's own loss on whole rows, and by the left-to-right likelihood on a sample of positions."""
        model = self.model
        tokenizer = self.tokenizer
        runtime = self.runtime
        runtime.print(f"{self.name}: measuring bpb")
        val_rows = self._read_rows("val", self.n_tokens, self.settings.device_batch_size)
        n_batches, batch_size, _ = val_rows.shape
        n_tokens = n_batches * batch_size * self.context * runtime.world_size
        train_rows = self._read_rows("train", n_tokens, batch_size)

        spans = bpb.sample_positions(val_rows, tokenizer, self.settings.chain_positions, runtime)
        n_positions = sum(runtime.gather(len(spans)))
        n_causal = sum(runtime.gather(sum(model.objective.causal_tokens(span) for span in spans)))
        positions = None
        one_a_pass = None
        four_a_pass = None
        if model.objective.supports("scoring"):
            positions = bpb.left_to_right(model, spans, tokenizer, runtime)
            one_a_pass = positions.estimate()
            if model.objective.loss_is_bound:
                four_a_pass = bpb.left_to_right(model, spans, tokenizer, runtime, STRIDE).estimate()

        val_checksums = runtime.gather(zlib.crc32(val_rows.numpy().data))
        result = BpbResult(
            train=bpb.bits_per_byte(model, train_rows, tokenizer, runtime),
            val=bpb.bits_per_byte(model, val_rows, tokenizer, runtime),
            is_bound=model.objective.loss_is_bound,
            chain=one_a_pass.value if one_a_pass else None,
            chain_standard_error=one_a_pass.standard_error if one_a_pass else None,
            chain_4=four_a_pass.value if four_a_pass else None,
            chain_4_standard_error=four_a_pass.standard_error if four_a_pass else None,
            causal_share=n_causal / n_positions,
            unigram=bpb.unigram(train_rows, val_rows, tokenizer, runtime),
            tokens=n_tokens,
            rows=json_digest([tokenizer.digest, val_checksums])[:12],
            distinct_share=bpb.distinct_fraction(val_rows, tokenizer, runtime),
            chain_positions=n_positions,
            ranks=runtime.world_size,
            seed=bpb.SEED,
        )
        parallel = model.parallel_stream(with_masks=True)
        control = model.parallel_stream(with_masks=False)
        if parallel and control:
            result["parallel"] = bpb.bits_per_byte(parallel, val_rows, tokenizer, runtime)
            result["parallel_without_masks"] = bpb.bits_per_byte(control, val_rows, tokenizer, runtime)
        return SavedBpb(result=result, positions=positions)


class TaskEvaluation:
    """One model on one task."""

    def __init__(self, evaluated: EvaluatedModel, task: CoreTask, settings: EvalSettings, runtime: Runtime):
        """Looks for saved items. The key leaves out the baseline, which changes no item's result."""
        self.evaluated = evaluated
        self.task = task
        self.settings = settings
        self.runtime = runtime
        self.scoring = Scoring(settings.scoring, settings.draws)
        self.stops_early = core.stops_early(evaluated.scorer, task, self.scoring, settings.all_losses)
        key = {
            "model": evaluated.digest,
            "label": task.label,
            "kind": task.kind,
            "shots": task.shots,
            "delimiter": task.delimiter,
            "data": task.digest(),
            "max_per_task": settings.max_per_task,
            "scoring": evaluated.scorer.rules.describe_scoring(self.scoring),
            "stops_early": self.stops_early,
        }
        self.saved: SavedResult[list[ItemResult]] = SavedResult(key, runtime)
        self.partial = PartialResults(self.saved)

    @property
    def is_saved(self) -> bool:
        return self.saved.value is not None

    def make_items(self) -> core.Items:
        return core.make_items(self.task, self.evaluated.encode, self.settings.max_per_task)

    def run(self) -> TaskResult:
        results = self.saved.value or self._score()
        accuracy = core.accuracy(results)
        n_causal = sum(result["causal"] for result in results)
        n_scored = sum(result["scored"] for result in results)
        return TaskResult(
            accuracy=accuracy,
            centered=self.task.centered(accuracy),
            n=len(results),
            over_context=sum(result["tokens"] > self.evaluated.facts["context"] for result in results),
            causal_share=n_causal / n_scored,
            seconds=self.saved.cost["seconds"],
            input_tokens=self.saved.cost["input_tokens"],
            items_file=str(self.saved.path),
        )

    def _score(self) -> list[ItemResult]:
        """Score the items that no earlier run has, saving on the way. The saved cost includes those runs'."""
        runtime = self.runtime
        scorer = self.evaluated.scorer
        partial = self.partial
        started = time.perf_counter()
        fed_at_start = scorer.backend.tokens_fed
        chunk_started = started
        fed_before_chunk = fed_at_start

        def on_chunk(results: core.ItemResults) -> None:
            nonlocal chunk_started, fed_before_chunk
            now = time.perf_counter()
            partial.add(results, now - chunk_started, scorer.backend.tokens_fed - fed_before_chunk)
            chunk_started = now
            fed_before_chunk = scorer.backend.tokens_fed
            advance(len(results))

        items = self.make_items()
        shard = range(runtime.rank, items.count, runtime.world_size)
        n_done = sum(index in partial.done for index in shard)
        with progress_bar(self.task.label, len(shard), n_done, shown=runtime.rank == 0) as advance:
            try:
                results = core.evaluate(
                    scorer, items, self.scoring, runtime, self.settings.all_losses, partial.done, on_chunk
                )
            except BaseException:  # Ctrl-C too
                partial.save()
                raise

        cost = Cost(
            seconds=partial.seconds + time.perf_counter() - started,
            input_tokens=partial.input_tokens + sum(runtime.gather(scorer.backend.tokens_fed - fed_at_start)),
        )
        self.saved.save(results, cost)
        partial.discard()
        return results


class Evaluation:
    """One model's bpb if `with_bpb`, and its scores on the tasks of `bundle` if there is one."""

    def __init__(
        self, evaluated: EvaluatedModel, settings: EvalSettings, bundle: Bundle | None, with_bpb: bool, runtime: Runtime
    ):
        self.evaluated = evaluated
        self.settings = settings
        self.bundle = bundle
        self.runtime = runtime
        self.tasks = [TaskEvaluation(evaluated, task, settings, runtime) for task in bundle.tasks] if bundle else []
        self.bpb = BpbEvaluation(evaluated, settings, runtime) if with_bpb and evaluated.model else None

    def run(self) -> BaseResult:
        result = BaseResult(**self.evaluated.facts)
        if self.bpb:
            result["bpb"] = self.bpb.run()
        if self.bundle:
            result["core"] = self._run_tasks(self.bundle)
        return result

    def _run_tasks(self, bundle: Bundle) -> CoreResult:
        """Prints a line for each task that was not saved already."""
        results = {}
        for each in self.tasks:
            was_saved = each.is_saved
            label = each.task.label
            results[label] = each.run()
            if not was_saved:
                progress = f"[{sum(task.is_saved for task in self.tasks)}/{len(self.tasks)}]"
                accuracy = results[label]["accuracy"]
                self.runtime.print(f"{self.evaluated.name}: {progress} {label}, accuracy {accuracy:.4f}")

        scoring = Scoring(self.settings.scoring, self.settings.draws)
        summary = CoreResult(
            name=bundle.score_name,
            score=core.score(bundle.tasks, [results[task.label]["accuracy"] for task in bundle.tasks]),
            scoring=scoring.method,
            method=self.evaluated.scorer.rules.describe_scoring(scoring),
            causal_share=sum(result["causal_share"] for result in results.values()) / len(results),
            max_per_task=self.settings.max_per_task,
            bundle=bundle.source,
            baselines_sha256=bundle.baselines_sha256,
            tasks=results,
        )
        if scoring.method == "bound":
            summary["draws"] = scoring.draws
            summary["seed"] = scoring.seed
            summary["stride"] = scoring.stride
        return summary

    def correct(self) -> list[np.ndarray]:
        """After `run`: for each task, 1 or 0 for each item."""
        return [np.array([item["correct"] for item in each.saved.value or ()], dtype=float) for each in self.tasks]

    def position_bits(self) -> bpb.PositionBits | None:
        """After `run`, if the model has a left-to-right bpb."""
        saved = self.bpb.saved.value if self.bpb else None
        return bpb.PositionBits(*saved["positions"]) if saved and saved["positions"] else None


def combine(stream_results: list[BaseResult]) -> BaseResult:
    """One record from those of a model and of its causal stream, if it has one."""
    result = stream_results[0].copy()
    if len(stream_results) > 1:
        result["causal"] = stream_results[1]
    return result


def record(checkpoint: Checkpoint, result: BaseResult) -> None:
    """Keep the result for the model's card, unless it has only samples."""
    if "bpb" not in result and "core" not in result:
        return
    settings: dict[str, object] = {}
    if "bpb" in result:
        settings["tokens"] = result["bpb"]["tokens"]
    if "core" in result:
        settings["items"] = {label: task["n"] for label, task in result["core"]["tasks"].items()}
        settings["method"] = result["core"]["method"]
    store.record(identity(checkpoint), "base", settings, result)
