"""Muon for the layers' matrices and AdamW for the rest, with the state sharded over the ranks, as in ZeRO-2.

There is no DDP wrapper. A step sums each gradient onto the rank that owns it, updates there, and sends the new weights
to all ranks. Groups, numbering and state are nanochat's, so optimizer files load both ways.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor

from nanochat.checkpoint.meta import RankState
from nanochat.common.runtime import Runtime
from nanochat.model.gpt import GPT
from nanochat.train import updates

SHARD_FROM = 1024  # AdamW tensors with fewer entries keep their whole state on every rank
# Muon's temporaries take about 26 bytes an entry, so one call gets no more entries than this, or else one matrix.
MUON_CALL_ENTRIES = 2**26
REFERENCE_WIDTH = 768  # at which nanochat's AdamW learning rates were tuned
DRAFT_HEAD_LR_SCALE = 3  # the head starts to learn late in a run, when the rate has fallen

# torch 2.13 has renamed these two, and warns about the names that earlier versions know.
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class LearningRates(NamedTuple):
    embedding: float
    unembedding: float
    matrix: float
    scalar: float


class Schedule(NamedTuple):
    """The hyperparameters that change from step to step."""

    lr_factor: float
    muon_momentum: float
    muon_decay: float


class ParamGroup(TypedDict, total=False):
    """As in torch.optim, and as it is stored."""

    kind: str  # "adamw" or "muon"
    params: list[Tensor]
    initial_lr: float
    lr: float
    weight_decay: float
    # AdamW
    betas: tuple[float, float]
    eps: float
    # Muon
    momentum: float
    ns_steps: int
    beta2: float
    replicated: bool  # every rank updates all of it. One large matrix cannot be shared out.


def adamw_group(params: list[Tensor], lr: float, betas: tuple[float, float], weight_decay: float) -> ParamGroup:
    return ParamGroup(
        kind="adamw",
        params=params,
        initial_lr=lr,
        lr=lr,
        betas=betas,
        eps=updates.ADAM_EPSILON,
        weight_decay=weight_decay,
    )


def muon_group(params: list[Tensor], lr: float) -> ParamGroup:
    """The schedule sets its momentum and its weight decay at every step."""
    return ParamGroup(
        kind="muon",
        params=params,
        initial_lr=lr,
        lr=lr,
        momentum=0.95,
        ns_steps=len(updates.POLAR_EXPRESS_COEFFICIENTS),
        beta2=updates.MUON_BETA2,
        weight_decay=0.0,
    )


def parameter_groups(network: GPT, rates: LearningRates) -> list[ParamGroup]:
    """nanochat's groups, in its order: six for AdamW, and then one for Muon for each shape of matrix.

    An earlier architecture has no groups for what it lacks. A draft head's matrices follow, in a group each.
    """
    width_scale = (REFERENCE_WIDTH / network.config.n_embd) ** 0.5
    embedding_lr = rates.embedding * width_scale
    architecture = network.config.architecture
    groups = [
        adamw_group([network.lm_head.weight], rates.unembedding * width_scale, betas=(0.8, 0.96), weight_decay=0.01),
        adamw_group([network.transformer.wte.weight], embedding_lr, betas=(0.8, 0.995), weight_decay=0.001),
    ]
    if network.value_embeds:
        tables: list[Tensor] = list(network.value_embeds.parameters())
        groups.append(adamw_group(tables, 0.5 * embedding_lr, betas=(0.8, 0.995), weight_decay=0.01))
    if architecture.x0_shortcut:
        groups.append(adamw_group([network.resid_lambdas], 0.01 * rates.scalar, betas=(0.8, 0.95), weight_decay=0.05))
        groups.append(adamw_group([network.x0_lambdas], rates.scalar, betas=(0.96, 0.95), weight_decay=0.0))
    if architecture.smear_and_backout:
        gates: list[Tensor] = [network.smear_gate.weight, network.smear_lambda, network.backout_lambda]
        groups.append(adamw_group(gates, 0.2, betas=(0.8, 0.95), weight_decay=0.0))
    matrices = list(network.transformer.h.parameters())
    for shape in sorted({matrix.shape for matrix in matrices}):
        groups.append(muon_group([matrix for matrix in matrices if matrix.shape == shape], rates.matrix))
    if network.draft_head is not None:
        for matrix in network.draft_head.parameters():
            groups.append(muon_group([matrix], DRAFT_HEAD_LR_SCALE * rates.matrix) | {"replicated": True})
    return groups


def scalar(value: float, runtime: Runtime) -> Tensor:
    """A 0-d fp32 tensor on the device. It is filled there and not copied, so the host does not wait."""
    return torch.full((), value, dtype=torch.float32, device=runtime.device)


class Bucket:
    """What one update works on: one AdamW tensor, or all the matrices of a Muon group, stacked.

    Its first axis is padded with zeros and cut into `n_shards` equal shards. This rank updates one of them, and holds
    the optimizer's state for that one alone.
    """

    def __init__(self, index: int, group: ParamGroup, params: list[Tensor], runtime: Runtime):
        first = params[0]
        self.index = index  # of its first parameter, among those of all groups
        self.group = group
        self.params = params
        self.is_muon = group["kind"] == "muon"
        self.is_sharded = (self.is_muon or first.numel() >= SHARD_FROM) and not group.get("replicated")
        self.n_shards = runtime.world_size if self.is_sharded else 1
        self.shard_index = runtime.rank if self.is_sharded else 0
        self.length = len(params) if self.is_muon else len(first)  # of the first axis, without the padding
        self.shard_length = math.ceil(self.length / self.n_shards)
        self.state = self._initial_state()

    def _initial_state(self) -> dict[str, Tensor]:
        """The keys are those in the files, and the names of the update's arguments."""
        first = self.params[0]
        if not self.is_muon:
            shape = (self.shard_length, *first.shape[1:])
            return {"exp_avg": first.new_zeros(shape), "exp_avg_sq": first.new_zeros(shape)}
        rows, columns = first.shape
        per_neuron = (self.shard_length, rows, 1) if rows >= columns else (self.shard_length, 1, columns)
        return {
            "momentum_buffer": first.new_zeros(self.shard_length, rows, columns),
            "second_momentum_buffer": first.new_zeros(per_neuron),
        }

    def join(self, tensors: list[Any]) -> Tensor:
        """The parameters, or their gradients, as one padded tensor."""
        return self.pad(torch.stack(tensors) if self.is_muon else tensors[0].detach())

    def pad(self, tensor: Tensor) -> Tensor:
        missing = self.n_shards * self.shard_length - len(tensor)
        if not missing:
            return tensor
        return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])

    def own_shard(self, joined: Tensor) -> Tensor:
        """A view, so that updating it updates `joined`."""
        start = self.shard_index * self.shard_length
        return joined[start : start + self.shard_length]

    def write_back(self, joined: Tensor) -> None:
        unpadded = joined[: self.length]
        values = unpadded.unbind() if self.is_muon else (unpadded,)
        for param, value in zip(self.params, values, strict=True):
            param.copy_(value)


def make_buckets(groups: list[ParamGroup], runtime: Runtime) -> list[Bucket]:
    buckets = []
    index = 0
    for group in groups:
        bundles = [group["params"]] if group["kind"] == "muon" else [[param] for param in group["params"]]
        for params in bundles:
            buckets.append(Bucket(index, group, params, runtime))
            index += len(params)
    return buckets


def matrices_per_call(stack: Tensor) -> int:
    """Of a (n, R, S) stack. It divides n, so that all calls have one shape and compile once."""
    n_matrices = len(stack)
    most = min(n_matrices, max(1, MUON_CALL_ENTRIES // stack[0].numel()))
    return max(count for count in range(1, most + 1) if n_matrices % count == 0)


class Optimizer:
    def __init__(self, network: GPT, rates: LearningRates, runtime: Runtime, compiled: bool = False):
        self.runtime = runtime
        self.groups = parameter_groups(network, rates)
        self.buckets = make_buckets(self.groups, runtime)
        self.steps_taken = scalar(0, runtime)  # without those that were skipped
        self.adamw: Callable[..., None] = updates.adamw
        self.muon: Callable[..., None] = updates.muon
        if compiled:
            self.adamw = torch.compile(updates.adamw, dynamic=False, fullgraph=True)
            self.muon = torch.compile(updates.muon, dynamic=False, fullgraph=True)

    def scale_learning_rates(self, factor: float) -> None:
        for group in self.groups:
            group["initial_lr"] *= factor

    @torch.no_grad()
    def step(self, schedule: Schedule, grad_scale: Tensor, skip: Tensor) -> None:
        """Update by `grad_scale` times the gradients' sum over the ranks, unless `skip` is true. Clears the gradients.

        All transfers of gradients start at once, and each update waits only for its own.
        """
        apply = (~skip).float()
        self.steps_taken += apply
        self._follow(schedule)
        # A draft head has no gradient, on any rank, in a step that trains only the causal stream.
        buckets = [bucket for bucket in self.buckets if bucket.params[0].grad is not None]
        incoming = [self._start_summing(bucket) for bucket in buckets]

        outgoing = []
        for bucket, (grad, transfer) in zip(buckets, incoming, strict=True):
            weights = bucket.join(bucket.params)
            shard = bucket.own_shard(weights)
            if transfer is not None:
                transfer.wait()
            self._update(bucket, shard, grad, grad_scale, apply)
            outgoing.append((weights, self._start_sharing(bucket, weights)))

        for bucket, (weights, transfer) in zip(buckets, outgoing, strict=True):
            if transfer is not None:
                transfer.wait()
            bucket.write_back(weights)

    def _follow(self, schedule: Schedule) -> None:
        for group in self.groups:
            group["lr"] = group["initial_lr"] * schedule.lr_factor
            if group["kind"] == "muon":
                group["momentum"] = schedule.muon_momentum
                group["weight_decay"] = schedule.muon_decay

    def _start_summing(self, bucket: Bucket) -> tuple[Tensor, dist.Work | None]:
        """This rank's shard of the summed gradient, and the transfer that must end before it is read."""
        grad = bucket.join([param.grad for param in bucket.params])
        for param in bucket.params:
            param.grad = None
        if self.runtime.world_size == 1:
            return grad, None
        if not bucket.is_sharded:
            return grad, dist.all_reduce(grad, async_op=True)
        shard = torch.empty_like(bucket.own_shard(grad))
        return shard, reduce_scatter(shard, grad, async_op=True)

    def _start_sharing(self, bucket: Bucket, weights: Tensor) -> dist.Work | None:
        """The transfer after which every rank has the same updated `weights`."""
        if bucket.n_shards > 1:
            return all_gather(weights, bucket.own_shard(weights).clone(), async_op=True)
        if bucket.is_muon and self.runtime.world_size > 1:  # each rank's compiled Muon may round in its own way
            return dist.broadcast(weights, src=0, async_op=True)
        return None

    def _update(self, bucket: Bucket, weight: Tensor, grad: Tensor, grad_scale: Tensor, apply: Tensor) -> None:
        """Change this rank's shard of the weights, and its state, in place."""
        group = bucket.group
        runtime = self.runtime
        arguments = {
            "grad_scale": grad_scale,
            "apply": apply,
            "lr": scalar(group["lr"], runtime),
            "weight_decay": scalar(group["weight_decay"], runtime),
        }
        if bucket.is_muon:
            dtype = torch.bfloat16 if runtime.dtype == torch.bfloat16 else torch.float32  # fp16 would overflow
            momentum = scalar(group["momentum"], runtime)
            count = matrices_per_call(weight)
            for start in range(0, len(weight), count):  # each matrix's update depends on no other
                part = slice(start, start + count)
                state = {name: moment[part] for name, moment in bucket.state.items()}
                self.muon(weight[part], grad[part], momentum=momentum, dtype=dtype, **state, **arguments)
        else:
            beta1, beta2 = (scalar(beta, runtime) for beta in group["betas"])
            step = self.steps_taken.clamp_min(1)  # if the first step is skipped, its bias correction must not be 0
            self.adamw(weight, grad, beta1=beta1, beta2=beta2, step=step, **bucket.state, **arguments)

    def state_dict(self) -> RankState:
        """This rank's shard, in the form of torch.optim: parameters are known by their numbers."""
        state: dict[int, dict[str, Any]] = {}
        for bucket in self.buckets:
            step = {} if bucket.is_muon else {"step": int(self.steps_taken)}
            state[bucket.index] = {**step, **bucket.state}
        numbers = itertools.count()
        return {
            "state": state,
            "param_groups": [{**group, "params": [next(numbers) for _ in group["params"]]} for group in self.groups],
        }

    def load_state_dicts(self, rank_states: list[RankState]) -> None:
        """Take the moments from the files of any number of ranks. Learning rates stay those of the flags."""
        for bucket in self.buckets:
            holders = rank_states if bucket.is_sharded else rank_states[:1]
            for name, moment in bucket.state.items():
                shards = [holder["state"][bucket.index][name] for holder in holders]
                if len(shards[0]) != math.ceil(bucket.length / len(shards)):
                    raise ValueError(f"{len(rank_states)} file(s) do not make up the whole state")
                unpadded = torch.cat(shards)[: bucket.length]
                moment.copy_(bucket.own_shard(bucket.pad(unpadded)))
        self.steps_taken.fill_(rank_states[0]["state"][0]["step"])
