"""The stage that fine-tunes a base model to chat."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

from nanochat.checkpoint import checkpoint
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.errors import UserError
from nanochat.common.files import file_digest
from nanochat.data import world_chat
from nanochat.data.conversation import Conversations, render
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals import bpb
from nanochat.evals.chat import CHATCORE, CHOICE_TASKS
from nanochat.inference.sampling import BLOCK
from nanochat.objectives import OBJECTIVES
from nanochat.pipeline import costs, sizes, training_stages
from nanochat.pipeline.input_stages import WORLD_SEED, demo_chat_dir
from nanochat.pipeline.request import speedrun_advice
from nanochat.pipeline.setup import PlannedModel, SpeedrunSetup, check_training_memory, training_flags
from nanochat.pipeline.sizes import CHAT_SETS, ChatSize
from nanochat.pipeline.stage import Stage, TrainingRun, Work, torchrun
from nanochat.train import finetuning, inheritance
from nanochat.train.chat_loader import MAX_TOKENS
from nanochat.train.chat_settings import RlSettings, SftSettings
from nanochat.train.chat_validation import MAX_POSITIONS
from nanochat.train.loop import will_compile
from nanochat.train.plan import Plan, row_flops

SFT_SETS = [("SmolTalk", "train"), ("MMLU", "auxiliary_train"), ("GSM8K", "train")]
VALIDATION_SETS = [("SmolTalk", "test"), ("MMLU", "test"), ("GSM8K", "test")]
DEMO_ROW_BYTES = 125
WINDOW_SHARE = 0.6  # of a conversation that a bidirectional model is fed: up to a random window of a reply
REPLY_SHARE = 0.6  # of a conversation, which the assistant wrote
CHATCORE_BATCH = 8


def uses_demo_chat(setup: SpeedrunSetup) -> bool:
    return setup.request.generates_text and not setup.request.chat_data


def demo_conversations(setup: SpeedrunSetup) -> int:
    return setup.request.world_documents // 2


def demo_files(train: str, val: str) -> list[str]:
    return ["--data", str(demo_chat_dir() / train), "--val-data", str(demo_chat_dir() / val)]


def _refuse_earlier_demo(setup: SpeedrunSetup) -> None:
    """The speedrun writes the demo's conversations anew, and must not test a model of other ones on them."""
    runs = [checkpoint.newest(checkpoint.tag_dir(tag, "sft")) for tag in setup.tags]
    earlier = [saved for saved in runs if saved and _learned_earlier_demo(saved)]
    if not earlier:
        return
    folders = [checkpoint.tag_dir(saved.tag, source) for saved in earlier for source in ("sft", "rl")]
    listing = "".join(f"\n  {folder}" for folder in folders if folder.exists())
    raise UserError(
        "The demo's conversations have changed since these chat models were made, although they still open. "
        f"To fine-tune the base models again, move these folders away:{listing}\n"
        "Or set NANOCHAT_BASE_DIR to a new folder."
    )


def _learned_earlier_demo(saved: Checkpoint) -> bool:
    """The validation file tells, for it is quick to make and its size is fixed."""
    val_files = saved.meta.get("user_config", {}).get("val_data") or []
    if [Path(file).parent.name for file in val_files] != [demo_chat_dir().name]:
        return False
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "val.jsonl"
        world_chat.write_validation(path, WORLD_SEED)
        return file_digest(path) not in saved.meta.get("data_sha256", [])


def sft_flags(setup: SpeedrunSetup, model: PlannedModel) -> list[str]:
    flags = [*training_flags(setup.request, "chat_sft", model.objective), f"--model-tag={model.tag}"]
    if setup.request.chat_data:
        return [*flags, "--data", *setup.request.chat_data]
    return flags + demo_files("train.jsonl", "val.jsonl") if uses_demo_chat(setup) else flags


def sft_settings(setup: SpeedrunSetup, model: PlannedModel) -> SftSettings:
    return SftSettings.from_flags(setup.parse("chat_sft", sft_flags(setup, model)))


def public_sets(settings: SftSettings) -> list[tuple[str, str]]:
    """What chat_sft would download, by task and split."""
    sets = [] if settings.data else SFT_SETS + VALIDATION_SETS
    return sets + [(task, "test") for task in CHATCORE] if settings.chatcore_interval > 0 else sets


def sft_stage(setup: SpeedrunSetup, model: PlannedModel, epoch_steps: int | None) -> Stage:
    """`epoch_steps` is the length of an epoch, if a rehearsal has measured it."""
    if uses_demo_chat(setup):
        _refuse_earlier_demo(setup)
    settings = sft_settings(setup, model)
    with speedrun_advice(setup.request, "chat_sft", model.objective):
        shape = _checked_shape(setup, model, settings)
        train_size, val_size = _data_sizes(setup, settings, shape.config.sequence_len)
        saved = saved_chat_run("sft", settings)
    estimator = setup.estimator(model)
    length = shape.config.sequence_len

    steps = settings.num_iterations
    if steps == -1:
        steps = epoch_steps or math.ceil(_epoch_tokens(setup, model, settings, train_size, length) / shape.batch_size)
    steps_done = min(saved.step, steps) if saved else 0
    step_flops = shape.rows * row_flops(shape.settings, shape.config, shape.recipe)[1]
    # chat_sft knows its FLOPs beforehand only if it knows its steps.
    known_flops = steps * step_flops if settings.data or settings.num_iterations > 0 else 0
    compiles = will_compile(settings, known_flops, setup.machine.kind)
    stepping = estimator.steps((steps - steps_done) * step_flops, compiles)

    validations = max(1, costs.times_due(settings.eval_every, steps_done - 1, steps))
    validation_tokens = min(settings.eval_tokens, _validation_tokens(setup, model, val_size, length))
    best_copies = training_stages.best_copies_bytes(estimator, settings.eval_every)
    permanent = training_stages.permanent_saves(settings, steps_done, steps)
    work = [
        costs.starting(setup.machine, compiles),
        stepping,
        training_stages.saving(estimator, settings, permanent, stepping.seconds),
        estimator.bpb(validations * validation_tokens, length, repeats=True),
        *validations * [_left_to_right(setup, model, settings, val_size, length)],
        *costs.times_due(settings.chatcore_interval, steps_done, steps) * _chatcore(setup, model, settings),
    ]

    step_seconds = estimator.steps(step_flops, compiles).seconds
    rehearsed = training_stages.rehearsed_steps(2 * step_seconds)  # half as many as in pretraining
    return Stage(
        f"Fine-tune {model.tag}",
        f"{'about ' if settings.num_iterations == -1 else ''}{steps} steps, {train_size.rows} conversations",
        done=bool(saved and saved.meta.get("finished", True)),
        command=torchrun(setup.ranks, "chat_sft", *sft_flags(setup, model), "--resume"),
        work=work,
        memory=setup.machine.training_bytes(shape, setup.ranks),
        disk=permanent * estimator.checkpoint_bytes,
        temporary_disk=training_stages.ROLLING_CHECKPOINTS * estimator.checkpoint_bytes + best_copies,
        freed_disk=training_stages.rolling_bytes(saved),
        rehearsal_flags=_rehearsal_flags(setup, settings, shape, rehearsed, compiles),
        training=TrainingRun("sft", model.tag, compiles, estimator.checkpoint_bytes, rehearsed),
    )


def _checked_shape(setup: SpeedrunSetup, model: PlannedModel, settings: SftSettings) -> Plan:
    """The base model's plan, with fine-tuning's rows and batch."""
    check_chat_settings(setup, settings)
    base = model.plan
    finetuning.left_to_right_share(settings, base.objective, saved=None)
    values = inheritance.inherit(settings, vars(base.settings) | {"total_batch_size": base.batch_size})
    length = values["max_seq_len"]
    shape = replace(
        base,
        settings=replace(base.settings, device_batch_size=values["device_batch_size"], no_compile=settings.no_compile),
        config=replace(base.config, sequence_len=length),
        batch_size=values["total_batch_size"],
    )
    shape.micro_batches(setup.ranks)
    bpb.count_batches(settings.eval_tokens, values["device_batch_size"], length, setup.ranks, "--eval-tokens")
    check_training_memory(shape, setup.machine, setup.ranks)
    return shape


def check_chat_settings(setup: SpeedrunSetup, settings: SftSettings | RlSettings) -> None:
    training_stages.check_common_settings(settings, setup.machine)
    if settings.model_step not in (None, -1):
        raise UserError("--model-step is not for the speedrun, which builds on each model's last step. Remove it.")
    if settings.out_tag is not None:
        raise UserError("--out-tag is not for the speedrun, which keeps each model's stages under one tag. Remove it.")
    if settings.val_data and not settings.data:
        raise UserError("--val-data goes with --data. Give both, or neither.")


def saved_chat_run(source: str, settings: SftSettings | RlSettings) -> Checkpoint | None:
    """The newest checkpoint of this very run. One of another run is refused."""
    tag = settings.model_tag or ""
    saved = checkpoint.newest(checkpoint.tag_dir(tag, source))
    if saved is None:
        return None
    parent = checkpoint.newest(checkpoint.tag_dir(tag, "sft" if source == "rl" else "base"))
    if parent is None:
        raise UserError(f"{saved.folder} was made from a model that is gone. Move that folder away.")
    changes = finetuning.origin_changes(saved, finetuning.origin(parent, settings.data, settings.val_data))
    training_stages.refuse_other_run(saved, changes or settings.changes_since(saved.meta))
    return saved


def _data_sizes(setup: SpeedrunSetup, settings: SftSettings, length: int) -> tuple[ChatSize, ChatSize]:
    """Of the training and the validation conversations. The user's own are read, and so checked."""
    if uses_demo_chat(setup):
        train_size = ChatSize(demo_conversations(setup), DEMO_ROW_BYTES)
        return train_size, ChatSize(world_chat.VALIDATION_CONVERSATIONS, DEMO_ROW_BYTES)
    if settings.data:
        train, val = setup.commands.read_conversations(settings.data, settings.val_data)
        if setup.tokenizer:  # which a new run has before it pretrains
            _check_replies_fit(train, setup.tokenizer, length)
            _check_replies_fit(val, setup.tokenizer, length)
        return sizes.measure_conversations(train), sizes.measure_conversations(val)
    smoltalk, mmlu, gsm8k = (CHAT_SETS[key] for key in SFT_SETS)
    mixture = [smoltalk] + settings.mmlu_epochs * [mmlu] + settings.gsm8k_epochs * [gsm8k]
    return sizes.mixture_size(mixture), CHAT_SETS["SmolTalk", "test"]  # the other two add little text


def _check_replies_fit(conversations: Conversations, tokenizer: Tokenizer, length: int) -> None:
    loss_masks = (render(tokenizer, conversations[index], length)[1] for index in range(len(conversations)))
    if not any(any(loss_mask) for loss_mask in loss_masks):
        raise UserError(
            f"No conversation to train or validate on has a reply that starts within its first {length} tokens. "
            "Add shorter ones, or raise --max-seq-len."
        )


def _row_tokens(setup: SpeedrunSetup, model: PlannedModel, size: ChatSize, length: int) -> float:
    return min(setup.estimator(model).tokens(size.row_bytes), length, MAX_TOKENS)


def _epoch_tokens(
    setup: SpeedrunSetup, model: PlannedModel, settings: SftSettings, size: ChatSize, length: int
) -> float:
    objective = model.plan.objective
    row_tokens = _row_tokens(setup, model, size, length)
    if objective.causal:
        return size.rows * row_tokens
    share = finetuning.left_to_right_share(settings, objective, saved=None)
    n_masks = 0 if getattr(objective.recipe, "shift", False) else REPLY_SHARE * row_tokens
    left_to_right_tokens = min(row_tokens + n_masks, length)
    return size.rows * (share * left_to_right_tokens + (1 - share) * WINDOW_SHARE * row_tokens)


def _validation_tokens(setup: SpeedrunSetup, model: PlannedModel, size: ChatSize, length: int) -> float:
    """A bidirectional model is validated on every window of a reply, each with the text before it."""
    row_tokens = _row_tokens(setup, model, size, length)
    if OBJECTIVES[model.objective].causal:
        return size.rows * row_tokens
    n_windows = max(1.0, REPLY_SHARE * row_tokens / BLOCK)
    return size.rows * n_windows * WINDOW_SHARE * row_tokens


def _left_to_right(
    setup: SpeedrunSetup, model: PlannedModel, settings: SftSettings, size: ChatSize, length: int
) -> Work:
    """One measurement of left-to-right bpb. A causal model reads each conversation once."""
    row_tokens = _row_tokens(setup, model, size, length)
    pass_tokens = WINDOW_SHARE * row_tokens + BLOCK
    positions = min(MAX_POSITIONS, settings.eval_tokens / pass_tokens, REPLY_SHARE * size.rows * row_tokens)
    passes = min(positions, size.rows) if OBJECTIVES[model.objective].causal else positions
    seconds = setup.estimator(model).bpb(passes * pass_tokens, length).seconds
    return Work("chain", positions, seconds, repeats=True)


def _chatcore(setup: SpeedrunSetup, model: PlannedModel, settings: SftSettings) -> list[Work]:
    """One measurement of it, during training."""
    work = []
    for task in CHATCORE:
        size = CHAT_SETS[task, "test"]
        limit = settings.chatcore_max_cat if task in CHOICE_TASKS else settings.chatcore_max_sample
        problems = size.rows if limit == -1 else min(limit, size.rows)
        reply_tokens = 1 if task in CHOICE_TASKS else costs.REPLY_TOKENS
        work.append(setup.estimator(model).chat_task(task, size, problems, reply_tokens, CHATCORE_BATCH))
    return work


def _rehearsal_flags(setup: SpeedrunSetup, settings: SftSettings, shape: Plan, steps: int, compiles: bool) -> list[str]:
    batch_tokens = shape.settings.device_batch_size * shape.config.sequence_len * setup.ranks
    flags = training_stages.rehearsal_flags(steps, compiles)
    flags += training_stages.validation_rehearsal_flags(steps, settings.eval_tokens, batch_tokens)
    if settings.chatcore_interval > 0:
        written = CHATCORE_BATCH * setup.ranks if setup.machine.kind == "cuda" else setup.ranks
        if settings.chatcore_max_sample != -1:
            written = min(written, settings.chatcore_max_sample)
        flags.append(f"--chatcore-every={steps}")
        flags.append(f"--chatcore-max-cat={4 * CHATCORE_BATCH * setup.ranks}")
        flags.append(f"--chatcore-max-sample={written}")
    return flags
