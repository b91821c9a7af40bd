"""The stages after fine-tuning: the chat tasks, the demo's questions, and RL."""

from argparse import Namespace
from dataclasses import replace
from functools import partial

from nanochat import options as decoding_options
from nanochat.common.errors import UserError
from nanochat.data import world_chat
from nanochat.engine import make_sampling
from nanochat.evals import chat
from nanochat.objectives import OBJECTIVES
from nanochat.pipeline import base_stages, costs, sft_stages, sizes, training_stages
from nanochat.pipeline.input_stages import WORLD_SEED, demo_chat_dir
from nanochat.pipeline.request import speedrun_advice
from nanochat.pipeline.setup import PlannedModel, SpeedrunSetup, training_flags
from nanochat.pipeline.sizes import CHAT_SETS, ChatSize
from nanochat.pipeline.stage import Stage, TrainingRun, Work, python, torchrun
from nanochat.train import reinforcement
from nanochat.train.chat_settings import RlSettings
from nanochat.train.plan import USABLE_MEMORY

WAYS = ("default", "steps=2", "order=left-to-right", "mode=causal", "mode=speculative", "mode=parallel")
DEMO_QUESTIONS = 500  # about, of all kinds
DEMO_SUMS = 160  # at most, in a file that RL is tested on
DEMO_QUESTION_BYTES = 80  # with its reply
DEMO_REPLY_TOKENS = 16
REHEARSED_REPLY_TOKENS = 64
REHEARSED_RL_STEPS = 2


def quiz_stage(setup: SpeedrunSetup, source: str) -> Stage:
    """Every kind of question in the demo's world, for the models of "sft" or of "rl"."""
    work = [costs.starting(setup.machine)]
    for model in setup.models:
        texts = DEMO_QUESTIONS * len(base_stages.ways_of([model], WAYS))
        estimator = setup.estimator(model, ranks=1)
        seconds = estimator.decoding_seconds(texts, DEMO_REPLY_TOKENS, DEMO_REPLY_TOKENS, base_stages.DECODING_BATCH)
        work.append(Work("quiz", texts, seconds))  # a rehearsal asks them all
    flags = ["-i", source, "--questions", str(demo_chat_dir() / "test.jsonl")]
    flags += ["--ways", *base_stages.ways_of(setup.models, WAYS)]
    return Stage(
        f"Ask the {'RL' if source == 'rl' else 'chat'} models held-out questions",
        command=python("decode_eval", *setup.tags, *flags),
        work=work,
        memory=base_stages.inference_bytes(setup),
        rehearsal_flags=[f"--max-tokens={DEMO_REPLY_TOKENS}"],
    )


# The chat tasks


def _chat_eval_flags(setup: SpeedrunSetup, model: PlannedModel, source: str) -> list[str]:
    flags = [*setup.request.config_flags("chat_eval"), "-i", source, "-g", model.tag]
    if sft_stages.uses_demo_chat(setup):
        flags += ["--data", str(demo_chat_dir() / "sums_test.jsonl")]
    elif setup.request.data:  # such a run downloads no chat tasks, so RL is measured on its own test questions
        options = setup.parse("chat_eval", flags)
        if not (options.data or options.task_name):
            flags += ["--data", *(_rl_settings(setup, model).val_data or [])]
    return flags


def chat_eval_sets(setup: SpeedrunSetup, model: PlannedModel) -> list[tuple[str, str]]:
    """What chat_eval would download, by task and split."""
    options = setup.parse("chat_eval", _chat_eval_flags(setup, model, "sft"))
    with speedrun_advice(setup.request, "chat_eval"):
        return [(task, "test") for task in chat.task_names(options.task_name, options.data)]


def chat_eval_stages(setup: SpeedrunSetup, model: PlannedModel, source: str) -> list[Stage]:
    """Around RL, a model is also evaluated in the way that RL samples, where its default is another."""
    flags = _chat_eval_flags(setup, model, source)
    stages = [_chat_eval_stage(setup, model, f"Evaluate {source}/{model.tag}", flags)]
    kind = OBJECTIVES[model.objective]
    if setup.request.rl and not kind.causal:
        exact = [f"--{name}={value}" for name, value in kind.exact_decoding.items()]
        stages.append(_chat_eval_stage(setup, model, f"Evaluate {source}/{model.tag} as RL samples", flags + exact))
    return stages


def _chat_eval_stage(setup: SpeedrunSetup, model: PlannedModel, name: str, flags: list[str]) -> Stage:
    """For one run of chat_eval with these flags, which are checked against the model's objective."""
    options = setup.parse("chat_eval", flags)
    with speedrun_advice(setup.request, "chat_eval"):
        training_stages.check_device_type(options.device_type, setup.machine)
        training_stages.check_writable(options.json)
        if options.step not in (None, -1) or options.objective not in (None, model.objective):
            raise UserError("--step and --objective are not for the speedrun, which names each model. Remove them.")
        make_sampling(OBJECTIVES[model.objective], model.tag, True, decoding_options.sampling_options(options))
        tasks = _chat_task_sizes(setup, options)
    estimator = setup.estimator(model)
    work = [costs.starting(setup.machine)]
    for task, size in tasks.items():
        problems = min(size.rows, options.max_problems or size.rows)
        if task in chat.CHOICE_TASKS:
            work.append(estimator.chat_task(task, size, problems, 1, options.batch_size))
        else:
            reply_tokens = min(options.max_new_tokens, costs.REPLY_TOKENS)
            replies = problems * options.num_samples
            work.append(estimator.chat_task(task, size, replies, reply_tokens, options.batch_size))
    one_batch = options.batch_size * setup.ranks
    return Stage(
        name,
        command=torchrun(setup.ranks, "chat_eval", *flags),
        work=work,
        memory=estimator.weight_bytes + estimator.forward_bytes(setup.machine.scoring_tokens),
        rehearsal_flags=[
            f"--max-problems={min(one_batch, options.max_problems or one_batch)}",
            f"--max-new-tokens={min(options.max_new_tokens, REHEARSED_REPLY_TOKENS)}",
            "--json=",
        ],
    )


def _chat_task_sizes(setup: SpeedrunSetup, options: Namespace) -> dict[str, ChatSize]:
    tasks = {task: CHAT_SETS[task, "test"] for task in chat.task_names(options.task_name, options.data)}
    if sft_stages.uses_demo_chat(setup):
        return tasks | {"sums_test": ChatSize(DEMO_SUMS, DEMO_QUESTION_BYTES)}
    for file in options.data or []:
        task = setup.commands.read_questions([file])
        if task.name in tasks:
            raise UserError(f"Two of the chat tasks have the name {task.name}. Drop one, or rename {file}.")
        tasks[task.name] = _size_of(task)
    return tasks


def _size_of(task: chat.ChatTask) -> ChatSize:
    return sizes.measure_conversations([problem.messages for problem in task.problems])


# RL


def _rl_flags(setup: SpeedrunSetup, model: PlannedModel) -> list[str]:
    flags = [*training_flags(setup.request, "chat_rl", model.objective), f"--model-tag={model.tag}"]
    if sft_stages.uses_demo_chat(setup):
        flags += sft_stages.demo_files("rl_train.jsonl", "sums_tuning.jsonl")
    return flags + _rl_batch_flags(setup, model)


def _rl_batch_flags(setup: SpeedrunSetup, model: PlannedModel) -> list[str]:
    """RL is not compiled, so its usual batch may be too much for a card that has room for the stages before it."""
    request = setup.request
    if request.device_batch_size or request.has_value("chat_rl", model.objective, "device-batch-size"):
        return []
    usable = USABLE_MEMORY * setup.machine.memory_of_a_rank(setup.ranks)
    replies = RlSettings.device_batch_size
    while replies > 1 and _rl_bytes(setup, model, replies) > usable:
        replies //= 2
    return [f"--device-batch-size={replies}"] if replies < RlSettings.device_batch_size else []


def _rl_bytes(setup: SpeedrunSetup, model: PlannedModel, replies: int) -> float:
    """Of a rank, in a pass with gradients over so many replies."""
    plan = model.plan
    settings = replace(plan.settings, device_batch_size=replies, no_compile=True)
    config = replace(plan.config, sequence_len=min(plan.config.sequence_len, reinforcement.REPLY_TOKENS))
    return setup.machine.training_bytes(replace(plan, settings=settings, config=config), setup.ranks)


def _rl_settings(setup: SpeedrunSetup, model: PlannedModel) -> RlSettings:
    return RlSettings.from_flags(setup.parse("chat_rl", _rl_flags(setup, model)))


def require_own_questions(setup: SpeedrunSetup, model: PlannedModel) -> None:
    settings = _rl_settings(setup, model)
    if not (settings.data and settings.val_data):
        raise UserError(
            "A run with --data downloads nothing, so --rl needs questions of your own: conversations that end with the "
            "right reply. Add --set chat_rl.data=TRAIN_FILE --set chat_rl.val-data=TEST_FILE, or drop --rl."
        )


def rl_sets(setup: SpeedrunSetup, model: PlannedModel) -> list[tuple[str, str]]:
    """What chat_rl would download, by task and split."""
    return [] if _rl_settings(setup, model).data else [("GSM8K", "train"), ("GSM8K", "test")]


def _question_sizes(setup: SpeedrunSetup, settings: RlSettings) -> tuple[ChatSize, ChatSize]:
    """Of those to train on, and those to test on."""
    if sft_stages.uses_demo_chat(setup):
        n_train = len(world_chat.rl_questions(WORLD_SEED))
        return ChatSize(n_train, DEMO_QUESTION_BYTES), ChatSize(DEMO_SUMS, DEMO_QUESTION_BYTES)
    if not settings.data:
        return CHAT_SETS["GSM8K", "train"], CHAT_SETS["GSM8K", "test"]
    if not settings.val_data:
        raise UserError("--data and --val-data go together. Give both, or neither.")
    train = setup.commands.read_questions(settings.data)
    test = setup.commands.read_questions(settings.val_data)
    return _size_of(train), _size_of(test)


def rl_stage(setup: SpeedrunSetup, model: PlannedModel) -> Stage:
    """A step's time is that of its rollouts and of their gradient."""
    settings = _rl_settings(setup, model)
    bytes_for = partial(_rl_bytes, setup, model)
    with speedrun_advice(setup.request, "chat_rl", model.objective):
        sft_stages.check_chat_settings(setup, settings)
        train, test = _question_sizes(setup, settings)
        reinforcement.check_settings(settings, setup.ranks, train.rows)
        make_sampling(OBJECTIVES[model.objective], model.tag, True, {"temperature": settings.temperature})
        setup.machine.check_fits(f"RL of {model.tag}", bytes_for, settings.device_batch_size, setup.ranks)
        saved = sft_stages.saved_chat_run("rl", settings)
    steps = reinforcement.count_steps(settings, train.rows)
    steps_done = min(saved.step, steps) if saved else 0

    estimator = setup.estimator(model)
    prompt_tokens = estimator.tokens(train.row_bytes)
    reply_tokens = min(settings.max_new_tokens, costs.REPLY_TOKENS)

    def rollout_seconds(replies: int) -> float:
        return estimator.decoding_seconds(replies, prompt_tokens, reply_tokens, settings.device_batch_size)

    replies = settings.examples_per_step * settings.num_samples
    passes = 1 if OBJECTIVES[model.objective].causal else min(settings.positions, reply_tokens)
    gradient_flops = replies * passes * (prompt_tokens + reply_tokens) * model.plan.config.flops_per_token()
    seconds = (steps - steps_done) * (
        rollout_seconds(replies) + estimator.steps(gradient_flops, compiled=False).seconds
    )
    tested = costs.times_due(settings.eval_every, steps_done - 1, steps) * min(settings.eval_examples, test.rows)
    permanent = training_stages.permanent_saves(settings, steps_done, steps)
    work = [
        costs.starting(setup.machine),
        Work("step", steps - steps_done, seconds),
        Work("pass@k", tested, rollout_seconds(tested * min(settings.device_batch_size, settings.num_samples))),
        training_stages.saving(estimator, settings, permanent, seconds),
    ]
    return Stage(
        f"Train {model.tag} by RL",
        f"{steps} steps",
        done=bool(saved and saved.meta.get("finished", True)),
        command=torchrun(setup.ranks, "chat_rl", *_rl_flags(setup, model), "--resume"),
        work=work,
        memory=bytes_for(settings.device_batch_size),
        disk=permanent * estimator.checkpoint_bytes,
        temporary_disk=training_stages.ROLLING_CHECKPOINTS * estimator.checkpoint_bytes,
        freed_disk=training_stages.rolling_bytes(saved),
        rehearsal_flags=[*training_stages.rehearsal_flags(REHEARSED_RL_STEPS, False), f"--eval-examples={setup.ranks}"],
        training=TrainingRun("rl", model.tag, False, estimator.checkpoint_bytes, REHEARSED_RL_STEPS),
    )
