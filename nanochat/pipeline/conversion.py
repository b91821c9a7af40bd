"""A speedrun with --init-from: its parent, and the settings that suit a conversion of it on this machine.

A preset's shape, budget, batch and learning rates are made for training from nothing, so these settings replace them.
The user's own values, from --set or a config file, still count, except for the shape.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanochat.checkpoint import catalog, checkpoint
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.checkpoint.meta import UserConfig
from nanochat.common import units
from nanochat.common.errors import UserError
from nanochat.common.gpus import GPUS
from nanochat.objectives import DEFAULT_OBJECTIVE, OBJECTIVES
from nanochat.pipeline.costs import Estimator
from nanochat.pipeline.machine import LOWEST_SHARE_OF_ESTIMATE, Machine, host_memory, named_machine
from nanochat.pipeline.request import SpeedrunRequest
from nanochat.train import inheritance
from nanochat.train.conversion import shape_flags
from nanochat.train.plan import REFERENCE_BATCH, USABLE_MEMORY, Plan, make_plan
from nanochat.train.settings import HORIZONS, Settings, flag_name

# The budget is the smaller of these two.
TOKENS_PER_PARAMETER = 2
MOST_HOURS = {"cuda": 8, "mps": 8, "cpu": 1}
FEWEST_ROWS = 400  # of a whole run, even if that takes longer
# The batch is as large as leaves WANTED_STEPS, from FEWEST_STEP_ROWS up to REFERENCE_BATCH tokens.
WANTED_STEPS = 500
FEWEST_STEP_ROWS = 8
RATE_FRACTION = 0.3  # of the parent's own learning rates. At the full rates it forgets more, and denoises no better.
RATES = ("embedding_lr", "unembedding_lr", "matrix_lr", "scalar_lr")
SHAPE = ("depth", "aspect_ratio", "head_dim")  # no other values fit the parent's weights

Values = dict[str, Any]  # of base_train's flags, by the names of their settings


@dataclass(frozen=True)
class Parent:
    name: str  # as every command takes it
    saved: Checkpoint  # its weights may still be on the hub

    @property
    def is_chat(self) -> bool:
        return self.saved.source != "base"

    @property
    def name_with_source(self) -> str:
        """For a command that would look for a chat model."""
        return f"{self.saved.source}/{catalog.split_source(self.name)[0]}"

    def describe(self) -> str:
        config = self.saved.config
        n_parameters = config.scaling_params + config.embedding_params
        return (
            f"{'a chat' if self.is_chat else 'a base'} model of {config.n_layer} layers x {config.n_embd}, "
            f"{units.count(n_parameters)} parameters"
        )


def find_parent(name: str) -> Parent:
    """It downloads no weights."""
    saved = catalog.find(name, quiet=True, weights=False)
    if saved.objective != DEFAULT_OBJECTIVE:
        raise UserError(f"--init-from needs an AR model, and {name} is a {saved.objective} model. Name another.")
    if saved.config.n_kv_head != saved.config.n_head:
        raise UserError(f"{name} shares keys between its heads, which base_train cannot train. Name another model.")
    saved.check(saved.tokenizer())
    if saved.stands_alone and Path(saved.given_name).expanduser().is_dir():
        # With its full path, the run resumes from any directory.
        _, source = catalog.split_source(name, source="")
        name = f"{source}/" if source else ""
        name += f"{saved.folder.resolve()}{saved.suffix}"
    return Parent(name, saved)


def conversion_flags(request: SpeedrunRequest, machine: Machine, parent: Parent, objective: str) -> list[str]:
    """Those of base_train that override the preset."""
    own = request.own_values("base_train", objective)
    values: Values = {"init_from": parent.name, "model_tag": _tag(request, parent, objective)}
    kind = OBJECTIVES[objective]
    if kind.named_recipe("best") != kind.named_recipe("plain"):
        values["recipe"] = request.recipe or "best"
    values |= shape_flags(parent.saved)
    values |= _learning_rates(parent.saved)
    if not request.device_batch_size:
        values["device_batch_size"] = -1
    values |= {name: own[name] for name in values if name in own and name not in ("init_from", *SHAPE)}

    # These two depend on the machine. A run that has begun keeps them, so that it can go on with another.
    begun = _begun_with(request, parent, objective)
    horizon = _own_horizon(own) or {"target_flops": _common_flops(request, machine, parent, objective)}
    device_rows = request.device_batch_size or max(1, int(values["device_batch_size"]))
    pass_rows = _count_ranks(request, machine) * device_rows
    batch_size = _choose_batch(_count_tokens(request, machine, parent, horizon), pass_rows, int(values["max_seq_len"]))
    values |= horizon
    values["total_batch_size"] = own.get("total_batch_size") or begun.get("total_batch_size") or batch_size
    return [f"{flag_name(name)}={value}" for name, value in values.items()]


def _tag(request: SpeedrunRequest, parent: Parent, objective: str) -> str:
    own = request.own_values("base_train", objective)
    return own.get("model_tag", f"{objective}-from-{parent.saved.tag}")


def _begun_with(request: SpeedrunRequest, parent: Parent, objective: str) -> UserConfig:
    """The settings of this objective's run, or none if it has not begun."""
    saved = checkpoint.newest(checkpoint.tag_dir(_tag(request, parent, objective)))
    return saved.meta.get("user_config", {}) if saved else {}


def chosen_settings(request: SpeedrunRequest, plan: Plan) -> list[str]:
    """The budget and the batch that this machine was given, as values of --set that give another machine the same."""
    objective = plan.settings.objective
    own = request.own_values("base_train", objective)
    assignments = []
    if not _own_horizon(own):
        assignments.append(f"base_train.{objective}.target-flops={plan.settings.target_flops:.15g}")
    if "total_batch_size" not in own:
        assignments.append(f"base_train.{objective}.total-batch-size={plan.batch_size}")
    return assignments


def _learning_rates(parent: Checkpoint) -> Values:
    """Before pretraining scales them to its batch. Where the parent's are on no record, they are nanochat's."""
    handed_down = inheritance.handed_down(parent)
    recorded = {**handed_down.get("user_config", {}), **handed_down}
    rates = {name: recorded.get(name) or getattr(Settings, name) for name in RATES}
    return {name: f"{RATE_FRACTION * rate:.6g}" for name, rate in rates.items()}


def _own_horizon(own: Values) -> Values:
    """The one that the user gave last, if any."""
    given = [name for name in own if name in HORIZONS and float(own[name]) > 0]
    return {name: own[name] for name in given[-1:]}


def _count_ranks(request: SpeedrunRequest, machine: Machine) -> int:
    return request.nproc or max(1, machine.gpus)


def _common_flops(request: SpeedrunRequest, machine: Machine, parent: Parent, objective: str) -> float:
    """Every objective gets the same, so the first run to begin decides for the others, wherever those begin."""
    for each in [objective, *OBJECTIVES]:
        flops = _begun_with(request, parent, each).get("target_flops", -1)
        if flops > 0 and not _own_horizon(request.own_values("base_train", each)):
            return flops
    return _choose_flops(request, machine, parent)


def _choose_flops(request: SpeedrunRequest, machine: Machine, parent: Parent) -> float:
    """They are rounded, since a peak that is measured differs from run to run."""
    config = parent.saved.config
    wanted = TOKENS_PER_PARAMETER * config.scaling_params * config.flops_per_token()
    speed = machine.assumptions.training_mfu * machine.peak_flops_of(_count_ranks(request, machine))
    affordable = 3600 * MOST_HOURS[machine.kind] * speed
    n_digits = 1 if machine.peak_is_measured else 2
    least = FEWEST_ROWS * config.sequence_len * config.flops_per_token()
    flops = max(least, min(wanted, float(f"{affordable:.{n_digits}g}")))
    return float(f"{flops:.2g}")


def _count_tokens(request: SpeedrunRequest, machine: Machine, parent: Parent, horizon: Values) -> float:
    """Roughly. A horizon in steps or epochs says nothing about them here, so it gets the usual budget's."""
    config = parent.saved.config
    if "target_param_data_ratio" in horizon:
        return float(horizon["target_param_data_ratio"]) * config.scaling_params
    flops = horizon.get("target_flops") or _choose_flops(request, machine, parent)
    return float(flops) / config.flops_per_token()


def _choose_batch(n_tokens: float, pass_rows: int, length: int) -> int:
    """In tokens. Its rows are a power of 2 times those that all ranks take in one pass."""
    step_tokens = min(n_tokens / WANTED_STEPS, REFERENCE_BATCH)
    wanted_rows = max(step_tokens / length, FEWEST_STEP_ROWS)
    doublings = max(0, math.floor(math.log2(wanted_rows / pass_rows)))
    return pass_rows * 2**doublings * length


def parent_changes(saved: Checkpoint, parent: Parent) -> list[str]:
    """Between the weights that a run began with and those that the name stands for now, once they are here."""
    was = (saved.meta.get("inherited") or {}).get("sha256")
    if was is None or parent.saved.bytes_to_download or was == parent.saved.digest:
        return []
    return [f"the weights of {parent.name} had SHA-256 {was} and now have {parent.saved.digest}"]


# Whether it fits


def check_fits(plan: Plan, machine: Machine, ranks: int, parent: Parent) -> None:
    """Refuse a conversion that does not fit even at one row a pass, and say what would."""
    _check_host_memory(plan, machine, ranks, parent)
    if plan.settings.device_batch_size > 0 or _fits(plan, machine, ranks):  # the user's own batch has a milder check
        return
    needed = machine.training_bytes(plan.with_device_batch(1), ranks)
    lines = [
        f"{parent.name} does not fit. It is {parent.describe()}. To convert it to {plan.settings.objective} takes "
        f"about {units.size(needed)} even at one row a pass, and each of {ranks} rank(s) can use "
        f"{units.size(USABLE_MEMORY * machine.memory_of_a_rank(ranks))} on {machine.name}. These should fit:"
    ]
    cards = [name for name in GPUS if _fits(plan, named_machine(name, 1), 1)]
    if cards:
        lines.append(f"- One of these cards: {', '.join(cards)}. To plan for it, add --dry-run --gpu {cards[0]}.")
    # Each rank holds all the weights and gradients. More ranks share only the optimizer's moments.
    counts = [count for count in (2, 4, 8) if count > ranks and _fits(plan, machine, count)]
    if counts and machine.kind == "cuda":
        lines.append(f"- {counts[0]} cards like this one.")
    lines.append(f"- Here, a parent of up to {_deepest_that_fits(plan, machine, ranks)} layers of the same kind.")
    if LOWEST_SHARE_OF_ESTIMATE * needed <= machine.memory_of_a_rank(ranks):
        lines.append("To try in spite of this estimate, pass --device-batch-size=1.")
    raise UserError("\n".join(lines))


def _fits(plan: Plan, machine: Machine, ranks: int) -> bool:
    return machine.training_bytes(plan.with_device_batch(1), ranks) < USABLE_MEMORY * machine.memory_of_a_rank(ranks)


def _deepest_that_fits(plan: Plan, machine: Machine, ranks: int) -> int:
    """With the parent's width per layer, context and vocabulary."""
    for depth in reversed(range(1, plan.config.n_layer)):
        settings = replace(plan.settings, depth=depth, num_iterations=1)
        if _fits(make_plan(settings, plan.config.vocab_size), machine, ranks):
            return depth
    return 0


def _check_host_memory(plan: Plan, machine: Machine, ranks: int, parent: Parent) -> None:
    """The host holds part of a checkpoint for each rank that resumes, and two whole gradients in a rehearsal."""
    needed = max(2, ranks) * Estimator(plan, machine, ranks).weight_bytes
    if machine.is_here and machine.kind == "cuda" and LOWEST_SHARE_OF_ESTIMATE * needed > host_memory():
        raise UserError(
            f"To convert {parent.name} on {ranks} card(s) takes up to {units.size(needed)} of the host's memory, and "
            f"this machine has {units.size(host_memory())}. Take a machine with more, or a smaller parent."
        )
