"""Several models under several decoding configs, on the same prompts, for decode_eval."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.errors import UserError
from nanochat.common.files import json_digest
from nanochat.common.runtime import Runtime
from nanochat.engine import Engine
from nanochat.evals import evaluated_model, generation, store, support
from nanochat.evals.generation import Question
from nanochat.evals.results import DecodingResult, RecordedDecoding
from nanochat.inference.sampling import BLOCK, SamplingParams
from nanochat.inference.sequence import GenerationRequest
from nanochat.model import graphs
from nanochat.objectives.protocol import Objective

DecodingOptions = Mapping[str, Any]  # some fields of SamplingParams: one value of --ways
SHOWN_DIGITS = 8  # of a digest


@dataclass(frozen=True)
class DecodeSettings:
    tags: list[str]  # of the models that write
    judge: str | None  # the tag of the model that scores the texts; without one, replies must be exactly right
    configs: list[DecodingOptions]  # each is for the models that heed all of its options
    items_name: str  # says in a report where the prompts came from
    n_judged: int  # the most texts to judge
    max_tokens: int
    temperature: float
    top_k: int
    seed: int
    batch_size: int | None  # None leaves it to `_choose_batch_size`


class DecodeOutcome(NamedTuple):
    results: dict[str, DecodingResult]  # by label: a baseline, and then each model under each of its configs
    notes: list[str]  # on how to read the speeds, and on configs that were left out


def evaluate(
    checkpoints: dict[str, Checkpoint], questions: list[Question], settings: DecodeSettings, runtime: Runtime
) -> DecodeOutcome:
    """`checkpoints` are the models and the judge, by tag. With no questions, the models continue documents."""
    engines = _load(checkpoints, settings, runtime)
    judge = engines[settings.judge] if settings.judge else None

    # A config that a model refuses must stop the command before any work.
    shared = {"temperature": settings.temperature, "top_k": settings.top_k, "seed": settings.seed}
    samplings = {
        tag: [(options, engine.sampling(**shared, **options)) for options in _configs_for(engine, settings.configs)]
        for tag, engine in engines.items()
        if tag in settings.tags
    }

    # The baseline, and each model's requests, as yet with default sampling parameters.
    if judge:
        real = generation.real_texts(judge, questions, settings.n_judged, settings.max_tokens)
        samples = [(text.request.prompt, text.tokens) for text in real]
        results = {"the real text": generation.judge_texts(judge, samples)}
        requests = {tag: [text.request for text in real] for tag in settings.tags}
        items_digest = json_digest(samples)
    else:
        results = {"commonest answer": generation.commonest_answer(questions)}
        requests = {tag: _question_requests(engines[tag], questions, settings.max_tokens) for tag in settings.tags}
        items_digest = json_digest(questions)
    all_requests = [request for tag in settings.tags for request in requests[tag]]
    batch_size, notes = _choose_batch_size(settings, all_requests, runtime.device.type)
    notes += _unheeded_notes([engines[tag] for tag in settings.tags], settings.configs)

    for tag in settings.tags:
        engine = engines[tag]
        for options, sampling in samplings[tag]:
            configured = [replace(request, sampling=sampling) for request in requests[tag]]
            if judge:
                result = generation.write_for_judge(engine, judge, configured, batch_size)
            else:
                result = generation.answer(engine, questions, configured, batch_size)

            words = _words(options)
            results[" ".join([tag, *words])] = result
            test = _describe_test(settings, checkpoints, len(configured), items_digest)
            recorded = RecordedDecoding(**result, test=test, way=" ".join(words) or "default")
            store.record(evaluated_model.identity(checkpoints[tag]), "decoding", [test, options], recorded)
    return DecodeOutcome(results, notes)


def _load(checkpoints: dict[str, Checkpoint], settings: DecodeSettings, runtime: Runtime) -> dict[str, Engine]:
    for tag in settings.tags:
        support.require(checkpoints[tag], "decoding", "writing text")
    if settings.judge:
        support.require(checkpoints[settings.judge], "scoring", "judging text")
    engines = {tag: Engine.load(checkpoint, runtime) for tag, checkpoint in checkpoints.items()}
    if len({engine.tokenizer.digest for engine in engines.values()}) > 1:
        raise UserError("These models have different tokenizers, so one cannot judge the other. Name others.")
    return engines


def _question_requests(engine: Engine, questions: list[Question], max_tokens: int) -> list[GenerationRequest]:
    return [engine.chat_request(question.messages, max_tokens, SamplingParams())[0] for question in questions]


def _configs_for(engine: Engine, configs: list[DecodingOptions]) -> list[DecodingOptions]:
    """Those whose every option the model heeds, or else only its default."""
    return [options for options in configs if heeds(engine.model.objective, options)] or [{}]


def heeds(objective: Objective, options: DecodingOptions) -> bool:
    if "mode" in options and options["mode"] not in objective.modes:
        return False
    return all(name in objective.controls for name in options)


def _unheeded_notes(engines: list[Engine], configs: list[DecodingOptions]) -> list[str]:
    unheeded = [options for options in configs if not any(heeds(each.model.objective, options) for each in engines)]
    return [f"None of these models can decode with {' '.join(_words(options))}." for options in unheeded]


def _words(options: DecodingOptions) -> list[str]:
    return [f"{name}={value}" for name, value in options.items()]


def _choose_batch_size(
    settings: DecodeSettings, requests: list[GenerationRequest], device_type: str
) -> tuple[int, list[str]]:
    """One for all the models, and any note that their speeds need."""
    if device_type not in graphs.GRAPH_DEVICES:
        return settings.batch_size or generation.BATCH_SIZE, []
    blocks = [options.get("block", BLOCK) for options in settings.configs]
    masks_ahead = max([BLOCK, *blocks])
    longest_text = max(len(request.prompt) + request.max_tokens for request in requests)
    graphed = generation.graphed_batch_size(longest_text + masks_ahead)
    batch_size = settings.batch_size or graphed
    note = f"Speeds are for {batch_size} text(s) at once, and leave out the capture of CUDA graphs."
    if batch_size > graphed:
        note += f" Above -b {graphed}, a model without a KV cache may not run as a graph, while the others do."
    return batch_size, [note]


def _describe_test(
    settings: DecodeSettings, checkpoints: dict[str, Checkpoint], n_items: int, items_digest: str
) -> str:
    """The report plots together the results that have the same description.

    A judge can be trained again and a file can be edited, so the description has digests beside their names.
    """
    measure = "exactly right"
    if settings.judge:
        judge = checkpoints[settings.judge]
        weights = evaluated_model.identity(judge)
        measure = f"judged by {judge.name} (weights {weights[:SHOWN_DIGITS]})"
    items = f"{n_items} {settings.items_name} items (contents {items_digest[:SHOWN_DIGITS]})"
    return f"{measure}, {items}, up to {settings.max_tokens} tokens, t {settings.temperature:g}, top-k {settings.top_k}"
