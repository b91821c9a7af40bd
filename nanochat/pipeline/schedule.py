"""All stages of a speedrun, in order. Making the schedule checks every stage's settings, and writes nothing."""

from dataclasses import dataclass, replace
from pathlib import Path

from nanochat.common import configs, units
from nanochat.common.errors import UserError
from nanochat.objectives import OBJECTIVES
from nanochat.pipeline import base_stages, chat_stages, conversion, input_stages, sft_stages
from nanochat.pipeline.request import Commands, SpeedrunRequest
from nanochat.pipeline.setup import SpeedrunSetup, has_tasks, make_setup
from nanochat.pipeline.stage import Stage
from nanochat.train.plan import USABLE_MEMORY
from nanochat.train.settings import HORIZONS, Settings


@dataclass(frozen=True)
class StageSchedule:
    setup: SpeedrunSetup
    inputs: list[Stage]  # every download, the text and the tokenizer
    models: list[Stage]  # training and evaluation, which need no network
    served: list[str]  # the models of the chat page
    notes: list[str]

    @property
    def stages(self) -> list[Stage]:
        return self.inputs + self.models


def make_schedule(
    request: SpeedrunRequest, commands: Commands, bench_home: Path, epoch_steps: dict[str, int] | None = None
) -> StageSchedule:
    """`bench_home` is where `bench` saved its speeds. `epoch_steps` has measured lengths of SFT's epoch, by tag."""
    if request.rl and not request.has_chat:
        raise UserError("--rl starts from fine-tuned models, and --data alone makes none. Add --chat-data FILE.")
    setup = make_setup(request, commands)
    if request.rl and request.data:
        for model in setup.models:
            chat_stages.require_own_questions(setup, model)
    text = input_stages.text_stages(setup)
    table_options = setup.parse("compare", base_stages.table_flags(setup))

    models = [base_stages.pretraining_stage(setup, model, bench_home) for model in setup.models]
    table = base_stages.table_stage(setup, table_options)
    models.append(table)
    models += base_stages.judging_stages(setup)
    if request.has_chat:
        models += _chat_stages(setup, epoch_steps or {})
    if models[-1] is not table:
        models.append(base_stages.report_stage(setup, table))

    # The small downloads come first: one that fails does so at once.
    settings = [model.plan.settings for model in setup.models]
    bundle_paths = {each.eval_bundle for each in settings if each.core_metric_every > 0}
    if table_options.only != "bpb":
        bundle_paths.add(table_options.eval_bundle)
    inputs = input_stages.task_stages(setup, bundle_paths)
    inputs += input_stages.reference_model_stages(table_options.hf_path)
    if request.has_chat:
        inputs += input_stages.chat_set_stages(setup, _public_chat_sets(setup))
    if sft_stages.uses_demo_chat(setup):
        inputs.append(input_stages.demo_chat_stage(sft_stages.demo_conversations(setup)))
    inputs += input_stages.kernel_stages(setup)
    inputs += input_stages.parent_stages(setup)
    notes = _notes(setup) + _memory_notes(setup, models)
    return StageSchedule(setup, inputs + text, models, _served_models(setup), notes)


def _has_chat_eval(setup: SpeedrunSetup) -> bool:
    """A run on the user's own conversations downloads no chat tasks, unless RL is to be measured."""
    request = setup.request
    return request.rl or not (request.generates_text or request.chat_data)


def _chat_stages(setup: SpeedrunSetup, epoch_steps: dict[str, int]) -> list[Stage]:
    stages = [sft_stages.sft_stage(setup, model, epoch_steps.get(model.tag)) for model in setup.models]
    if sft_stages.uses_demo_chat(setup):
        stages.append(chat_stages.quiz_stage(setup, "sft"))
    if _has_chat_eval(setup):
        if setup.parent and setup.parent.is_chat:
            [of_parent] = chat_stages.chat_eval_stages(setup, setup.compared[0], "sft")
            stages.append(replace(of_parent, name="Evaluate the parent"))
        for model in setup.models:
            stages += chat_stages.chat_eval_stages(setup, model, "sft")
    if setup.request.rl:
        for model in setup.models:
            stages.append(chat_stages.rl_stage(setup, model))
            stages += chat_stages.chat_eval_stages(setup, model, "rl")
        if sft_stages.uses_demo_chat(setup):
            stages.append(chat_stages.quiz_stage(setup, "rl"))
    return stages


def _public_chat_sets(setup: SpeedrunSetup) -> set[tuple[str, str]]:
    sets: set[tuple[str, str]] = set()
    for model in setup.models:
        sets.update(sft_stages.public_sets(sft_stages.sft_settings(setup, model)))
        if _has_chat_eval(setup):
            sets.update(chat_stages.chat_eval_sets(setup, model))
        if setup.request.rl:
            sets.update(chat_stages.rl_sets(setup, model))
    return sets


def _served_models(setup: SpeedrunSetup) -> list[str]:
    """A parent is served last. Its models may be large, so the list ends where a device's memory does."""
    names = _trained_models(setup)
    if setup.parent is None:
        return names
    names.append(setup.parent.name_with_source)
    estimator = setup.estimator(setup.models[0])
    free = USABLE_MEMORY * setup.machine.memory_of_a_rank(1) - estimator.forward_bytes(setup.machine.scoring_tokens)
    return names[: max(1, int(free / estimator.weight_bytes))]


def _trained_models(setup: SpeedrunSetup) -> list[str]:
    """Models that can infill come first, and their base models after them, for the page's infill tab."""
    infilling = [model.tag for model in setup.models if "infill" in OBJECTIVES[model.objective].controls]
    tags = infilling + [tag for tag in setup.tags if tag not in infilling]
    if not setup.request.has_chat:
        return [f"base/{tag}" for tag in tags]
    filling_middles = [model.tag for model in setup.models if getattr(model.plan.recipe, "fim_share", 0)]
    names = tags + [f"base/{tag}" for tag in infilling + filling_middles]
    return names + [f"rl/{tag}" for tag in tags] if setup.request.rl else names


def _memory_notes(setup: SpeedrunSetup, stages: list[Stage]) -> list[str]:
    """For stages that are too near the limit to be refused by an estimate."""
    return [
        f"{stage.name} may not fit in {units.size(setup.machine.memory)}. Rehearse it, or lower its device-batch-size."
        for stage in stages
        if not stage.done and stage.memory > setup.machine.memory
    ]


def _notes(setup: SpeedrunSetup) -> list[str]:
    request = setup.request
    notes = _conversion_notes(setup)
    if not has_tasks(request, setup.commands):
        notes.append(
            "CORE is skipped, to download nothing. To add it, pass --eval-bundle PATH, or run `compare` afterwards."
        )
    if not request.has_chat:
        notes.append("Fine-tuning is skipped, to download nothing. To add it, pass --chat-data FILE.")
    for table in ("compare", "chat_sft", "chat_rl", "chat_eval"):
        if setup.machine.kind != "cpu" and setup.parse(table, request.config_flags(table)).device_type == "cpu":
            notes.append(f"[{table}] keeps to the CPU, and will take far longer than this budget says.")
    return notes + _unheeded_assignments(setup)


def _conversion_notes(setup: SpeedrunSetup) -> list[str]:
    if setup.parent is None:
        return []
    notes = [f"The parent, {setup.parent.name}, is {setup.parent.describe()}."]
    for model in setup.models:
        plan = model.plan
        notes.append(
            f"{model.tag} gets {plan.tokens / plan.config.scaling_params:.2g} tokens a parameter. For more or fewer, "
            f"add --set base_train.{model.objective}.target-param-data-ratio=TOKENS before it has begun."
        )
    return notes


def _unheeded_assignments(setup: SpeedrunSetup) -> list[str]:
    """A note for each --set that does not reach some objective."""
    request = setup.request
    changed = [configs.split_assignment(assignment)[0] for assignment in request.set]
    notes = []
    for table, *subtable, key in changed:
        setting = key.replace("-", "_")
        if setup.parent and (table == "tok_train" or (table == "base_train" and setting in conversion.SHAPE)):
            notes.append(f"{table}.{key} does not count, since the parent gives the tokenizer and the shape.")
            continue
        for model in setup.models:
            objective = model.objective
            if subtable not in ([], [objective]):
                continue
            is_horizon = table == "base_train" and setting in HORIZONS
            if is_horizon and request.recipe == "best" and not setup.parent and OBJECTIVES[objective].loss_is_bound:
                if subtable:
                    notes.append(f"--recipe best gives {objective} the FLOPs of AR, so its own {key} does not count.")
                continue
            has_other_horizon = is_horizon and _horizon(model.plan.settings) != setting
            is_overridden = has_other_horizon or request.has_own_value(table, objective, key)
            has_own_set = any(names[:2] == [table, objective] and _are_rivals(names[-1], key) for names in changed)
            if is_overridden and not has_own_set:
                notes.append(
                    f"{table}.{key} does not apply to {objective}, whose own table overrides it. "
                    f"To change it there too, add --set {table}.{objective}.{key}=VALUE."
                )
    return notes


def _are_rivals(key: str, other: str) -> bool:
    """Whether two keys decide the same thing."""
    names = {key.replace("-", "_"), other.replace("-", "_")}
    return len(names) == 1 or names <= set(HORIZONS)


def _horizon(settings: Settings) -> str:
    """The setting that gives the run's length."""
    return next((name for name in HORIZONS if getattr(settings, name) > 0), HORIZONS[-1])
