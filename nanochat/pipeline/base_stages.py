"""The stages of the base models: pretraining, the table, and quality against passes."""

import itertools
import json
from argparse import Namespace
from pathlib import Path

from nanochat.checkpoint import checkpoint
from nanochat.common import units
from nanochat.common.errors import UserError
from nanochat.data import shards
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals import bpb, decode_evaluation, generation, one_pass
from nanochat.evals.evaluated_model import with_short_rows
from nanochat.evals.settings import EvalSettings
from nanochat.inference.scoring import Scoring
from nanochat.model import speedups
from nanochat.objectives import OBJECTIVES
from nanochat.pipeline import conversion, costs, input_stages, speed, training_stages
from nanochat.pipeline.request import speedrun_advice
from nanochat.pipeline.setup import PlannedModel, SpeedrunSetup, bundle_flags, has_tasks, task_sizes
from nanochat.pipeline.sizes import TaskSize
from nanochat.pipeline.stage import Stage, TrainingRun, Work, python, torchrun
from nanochat.train.loop import will_compile
from nanochat.train.plan import make_plan

WAYS = ("default", "order=ancestral,steps=4", "order=ancestral,steps=2", "mode=speculative", "mode=parallel")
JUDGED_TEXTS = 64
JUDGED_TOKENS = 32
DECODING_BATCH = 32


def pretraining_stage(setup: SpeedrunSetup, model: PlannedModel, bench_home: Path) -> Stage:
    """Its time goes by the speed that `bench` saved under `bench_home`, if there is one."""
    plan = model.plan
    settings = plan.settings
    with speedrun_advice(setup.request, "base_train", model.objective):
        _check_pretraining(setup, model)
        saved = checkpoint.newest(checkpoint.tag_dir(model.tag))
        if saved:
            training_stages.refuse_other_run(saved, settings.changes_since(saved.meta))
            if setup.parent:
                training_stages.refuse_other_run(saved, conversion.parent_changes(saved, setup.parent))
            trained_on = saved.meta.get("shards", {})
            if input_stages.has_shards(trained_on):
                training_stages.refuse_other_run(saved, shards.changes(trained_on, shards.fingerprint("train")))
            tokenizer = setup.tokenizer or Tokenizer.load()
            saved.check(tokenizer)
            # A run keeps the defaults that it began with.
            plan = make_plan(settings, plan.config.vocab_size, saved.meta, tokenizer)
    steps_done = saved.step if saved else 0

    estimator = setup.estimator(model)
    compiles = will_compile(settings, plan.flops, setup.machine.kind)
    title = with_short_rows(plan.objective.title, float(plan.short_rows.share))
    detail = f"{title}, {plan.steps} steps, {units.count(plan.tokens)} tokens, {plan.flops:.1e} FLOPs"
    whole_run = estimator.steps(plan.flops, compiles, settings.fp8)
    seconds = whole_run.seconds
    benchmark = speed.saved_speed(bench_home, plan, setup.machine.name, setup.ranks)
    if setup.machine.is_here and benchmark.exists():
        seconds = plan.flops / json.loads(benchmark.read_bytes())["budget_flops_a_second"]
        detail += f", about {units.duration(seconds)} by bench"
    left = 1 - steps_done / plan.steps
    best_copies = training_stages.best_copies_bytes(estimator, settings.eval_every)
    permanent = training_stages.permanent_saves(settings, steps_done, plan.steps)
    work = [
        costs.starting(setup.machine, compiles),
        Work("step", left * plan.flops, left * seconds, repeats=True),
        training_stages.saving(estimator, settings, permanent, left * seconds),
        *_monitoring(setup, model, steps_done),
    ]

    steps = training_stages.rehearsed_steps(seconds / plan.steps)
    return Stage(
        f"Convert to {model.tag}" if setup.parent else f"Pretrain {model.tag}",
        detail,
        done=steps_done == plan.steps,
        command=torchrun(setup.ranks, "base_train", *model.flags, "--resume"),
        work=work,
        memory=setup.machine.training_bytes(plan, setup.ranks),
        disk=permanent * estimator.checkpoint_bytes,
        temporary_disk=training_stages.ROLLING_CHECKPOINTS * estimator.checkpoint_bytes + best_copies,
        freed_disk=training_stages.rolling_bytes(saved),
        rehearsal_flags=_pretraining_rehearsal_flags(setup, model, steps, compiles),
        training=TrainingRun("base", model.tag, compiles, estimator.checkpoint_bytes, steps),
    )


def _check_pretraining(setup: SpeedrunSetup, model: PlannedModel) -> None:
    """What base_train would refuse only once it has started."""
    settings = model.plan.settings
    training_stages.check_common_settings(settings, setup.machine)
    if settings.resume_from_step != -1:
        raise UserError("--resume-from-step is not for the speedrun, which resumes by itself. Remove it.")
    if settings.eval_every > 0:
        shape = (settings.device_batch_size, settings.max_seq_len)
        bpb.count_batches(settings.eval_tokens, *shape, setup.ranks, "--eval-tokens")
    if settings.fp8 and setup.machine.kind == "cuda" and not settings.no_compile:
        if setup.machine.capability < speedups.FP8_FROM:
            raise UserError(f"{setup.machine.name} has no fp8 arithmetic. Use --fp8=false.")
        if not setup.machine.has_torchao:
            raise UserError("--fp8 needs torchao. Install it with `bash install.sh fp8`.")


def _monitoring(setup: SpeedrunSetup, model: PlannedModel, steps_done: int) -> list[Work]:
    """The validations and CORE scores that come along the way."""
    plan = model.plan
    settings = plan.settings
    estimator = setup.estimator(model)
    validations = costs.times_due(settings.eval_every, steps_done - 1, plan.steps)  # the first step has one too
    work = [estimator.bpb(validations * settings.eval_tokens, settings.max_seq_len, repeats=True)]
    scores = costs.times_due(settings.core_metric_every, steps_done, plan.steps)
    if scores:
        denoiser = OBJECTIVES[model.objective].loss_is_bound
        tasks = task_sizes(settings.eval_bundle, labels=None)
        work += scores * estimator.core(tasks, settings.core_metric_max_per_task, denoiser, costs.Effort())
    return work


def _pretraining_rehearsal_flags(setup: SpeedrunSetup, model: PlannedModel, steps: int, compiles: bool) -> list[str]:
    settings = model.plan.settings
    flags = training_stages.rehearsal_flags(steps, compiles)
    flags.append(f"--core-metric-max-per-task={_rehearsed_items(setup, settings.core_metric_max_per_task)}")
    if settings.eval_every > 0:
        batch_tokens = settings.device_batch_size * settings.max_seq_len * setup.ranks
        flags += training_stages.validation_rehearsal_flags(steps, settings.eval_tokens, batch_tokens)
    return flags


def _rehearsed_items(setup: SpeedrunSetup, max_per_task: int) -> int:
    """Of each task. A card reaches its real speed only on full batches."""
    items = 32 * setup.ranks if setup.machine.kind == "cuda" else max(4, setup.ranks)
    return items if max_per_task == -1 else min(items, max_per_task)


# The table


def table_flags(setup: SpeedrunSetup) -> list[str]:
    request = setup.request
    flags = [*(model.tag for model in setup.compared), *request.config_flags("compare"), *request.batch_flags()]
    if not has_tasks(request, setup.commands):
        return [*flags, "--only=bpb"]
    if setup.parent and setup.parent.is_chat and setup.parse("compare", flags).only is None:
        flags.append("--only=base")  # it takes the chat tasks later, on the same terms as the others
    return flags + bundle_flags(request)


def table_stage(setup: SpeedrunSetup, options: Namespace) -> Stage:
    """`options` are compare's."""
    context = max(model.plan.config.sequence_len for model in setup.compared)
    batch_tokens = options.device_batch_size * context * setup.ranks
    settings = EvalSettings.from_flags(options)

    def bytes_for(rows: int) -> float:
        return inference_bytes(setup, rows * context)

    with speedrun_advice(setup.request, "compare"):
        training_stages.check_device_type(options.device_type, setup.machine)
        training_stages.check_writable(options.json)
        if options.only == "chat":
            raise UserError("--only=chat leaves the base models without a table. Remove it.")
        if options.only != "tasks":
            shape = (options.device_batch_size, context)
            bpb.count_batches(settings.bpb_tokens, *shape, setup.ranks, settings.bpb_tokens_flag)
        tasks = {} if options.only == "bpb" else task_sizes(options.eval_bundle, options.tasks)
        setup.machine.check_fits("The table", bytes_for, options.device_batch_size, setup.ranks)

    work = [costs.starting(setup.machine)]
    split_tokens = 0 if options.only == "tasks" else _split_tokens(setup, settings)
    for model in setup.compared:
        work += _scoring(setup, model, settings, tasks, split_tokens)
    rehearsal_flags = [
        f"--max-per-task={_rehearsed_items(setup, options.max_per_task)}",
        f"--split-tokens={min(settings.bpb_tokens, 2 * batch_tokens)}",
        f"--chain-positions={min(options.chain_positions, 128 * setup.ranks)}",
        "--json=",  # a file that the config names is for the real figures
    ]
    return Stage(
        "Compare the models",
        "saved results are reused",
        command=torchrun(setup.ranks, "compare", *table_flags(setup)),
        work=work,
        memory=bytes_for(options.device_batch_size),
        rehearsal_flags=rehearsal_flags,
    )


def _split_tokens(setup: SpeedrunSetup, settings: EvalSettings) -> int:
    """That bpb will read of each split. Until the text is there, it is assumed to be long enough."""
    if settings.split_tokens or setup.tokenizer is None or len(shards.all_paths()) < 2:
        return settings.bpb_tokens
    return min(settings.bpb_tokens, one_pass.estimate_tokens(setup.tokenizer, "val"))


def _scoring(
    setup: SpeedrunSetup, model: PlannedModel, settings: EvalSettings, tasks: dict[str, TaskSize], split_tokens: int
) -> list[Work]:
    """For each of the model's columns: a block model has one as a denoiser, and one as a causal model."""
    kind = OBJECTIVES[model.objective]
    estimator = setup.estimator(model)
    length = model.plan.config.sequence_len
    columns_are_denoisers = [True, False] if kind.causal and kind.loss_is_bound else [kind.loss_is_bound]
    effort = costs.Effort(Scoring(settings.scoring, settings.draws), settings.all_losses)
    work = []
    for denoiser in columns_are_denoisers:
        work += estimator.core(tasks, settings.max_per_task, denoiser, effort)
        if split_tokens:
            work.append(estimator.bpb(2 * split_tokens, length))  # of the train and the val split
            work.append(estimator.left_to_right(settings.chain_positions, split_tokens / length, denoiser))
    if split_tokens and "parallel" in model.plan.objective.modes:
        work.append(estimator.bpb(2 * split_tokens, length))  # the draft head's, with its masks and without
    return work


def report_stage(setup: SpeedrunSetup, table: Stage) -> Stage:
    """The table's command again, which now finds its results saved, and the chat models beside them."""
    return Stage(
        "Add the rest to the report",
        command=table.command,
        work=[costs.starting(setup.machine)],
        memory=table.memory,
        rehearsal_flags=table.rehearsal_flags,
    )


# Quality against passes


def ways_of(models: list[PlannedModel], ways: tuple[str, ...]) -> list[str]:
    """Those of these ways of decoding that any of the models has."""
    heeded = []
    for way in ways:
        options = {} if way == "default" else dict(pair.split("=") for pair in way.split(","))
        if any(decode_evaluation.heeds(model.plan.objective, options) for model in models):
            heeded.append(way)
    return heeded


def judging_stages(setup: SpeedrunSetup) -> list[Stage]:
    """There is none without an AR model as the judge, or without real prose to continue."""
    judges = [model.tag for model in setup.compared if not OBJECTIVES[model.objective].loss_is_bound]
    if not judges or setup.request.generates_text or not _has_texts_to_continue(setup):
        return []
    work = [costs.starting(setup.machine)]
    for model in setup.compared:
        texts = JUDGED_TEXTS * len(ways_of([model], WAYS))
        estimator = setup.estimator(model, ranks=1)
        seconds = estimator.decoding_seconds(texts, generation.PROMPT_TOKENS, JUDGED_TOKENS, DECODING_BATCH)
        work.append(Work("decode", texts, seconds))  # few enough that a rehearsal writes them all
    flags = ["--judge", judges[0], f"--samples={JUDGED_TEXTS}", f"--max-tokens={JUDGED_TOKENS}"]
    flags += ["--ways", *ways_of(setup.models, WAYS)]
    stage = Stage(
        "Measure quality against passes",
        command=python("decode_eval", *(model.tag for model in setup.compared), *flags),
        work=work,
        memory=inference_bytes(setup),
    )
    return [stage]


def inference_bytes(setup: SpeedrunSetup, tokens: int = 0) -> float:
    """With all models loaded at once, for a pass of so many tokens or of the usual number."""
    tokens = max(tokens, setup.machine.scoring_tokens)
    estimators = [setup.estimator(model) for model in setup.compared]
    weights = sum(estimator.weight_bytes for estimator in estimators)
    return weights + max(estimator.forward_bytes(tokens) for estimator in estimators)


def _has_texts_to_continue(setup: SpeedrunSetup) -> bool:
    """Whether two validation documents are long enough. Until the text is there, they are assumed to be."""
    if setup.tokenizer is None or len(shards.all_paths()) < 2:
        return True
    lengths = (len(setup.tokenizer.encode_document(text)) for text in shards.documents("val"))
    long_enough = (length for length in lengths if length >= generation.PROMPT_TOKENS + JUDGED_TOKENS)
    return len(list(itertools.islice(long_enough, 2))) == 2
