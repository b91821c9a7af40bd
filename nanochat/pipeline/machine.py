"""The machine that a run is planned for, and the speeds that its budget assumes."""

import importlib.util
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from nanochat.common import runtime, units
from nanochat.common.errors import UserError, suggest
from nanochat.common.gpus import GPUS, Gpu, find_gpu
from nanochat.inference.batching import tokens_a_batch
from nanochat.train.plan import Plan

HOPPER = (9, 0)
UNCOMPILED_SPEED = {"cuda": 0.5, "mps": 1.0, "cpu": 0.8}  # of training, as a fraction of the assumed MFU
# A memory estimate errs on the high side. A batch is refused only if even this share of its estimate is too much.
LOWEST_SHARE_OF_ESTIMATE = 0.7
DOWNLOAD_BYTES_PER_SECOND = 100e6
DISK_BYTES_PER_SECOND = 500e6
UNLISTED_BANDWIDTH = {"cuda": 500e9, "mps": 100e9, "cpu": 20e9}  # bytes a second


@dataclass(frozen=True)
class Assumptions:
    """MFU is the share of the device's peak FLOPs that the model's own arithmetic reaches."""

    training_mfu: float
    fp8_training_mfu: float  # as a share of the 16-bit peak
    scoring_mfu: float  # forward passes of any shape, without the compiler
    layer_seconds: float  # what a layer costs in a decoding pass, however few its tokens
    start_seconds: float  # of a command
    compile_seconds: float


ASSUMPTIONS = {
    "cuda": Assumptions(0.40, 0.48, 0.20, layer_seconds=2e-4, start_seconds=20, compile_seconds=120),
    "mps": Assumptions(0.35, 0.35, 0.25, layer_seconds=6e-4, start_seconds=5, compile_seconds=0),
    "cpu": Assumptions(0.50, 0.50, 0.35, layer_seconds=3e-4, start_seconds=5, compile_seconds=45),
}


@dataclass(frozen=True)
class Machine:
    kind: str  # cuda, mps or cpu
    name: str  # of a device
    gpus: int
    memory: float  # bytes of a device
    dtype: torch.dtype
    peak_flops: float  # a second, of one card or of the whole CPU
    bandwidth: float  # bytes a second, likewise
    capability: tuple[int, int]  # of a card
    has_torchao: bool
    is_here: bool = True
    peak_is_measured: bool = False

    @property
    def assumptions(self) -> Assumptions:
        return ASSUMPTIONS[self.kind]

    @property
    def has_fast_fp8(self) -> bool:
        return self.capability == HOPPER and self.has_torchao

    @property
    def scoring_tokens(self) -> int:
        """In one pass."""
        return tokens_a_batch(self.kind)

    def fit(self, plan: Plan, ranks: int) -> Plan:
        """With the device batch that base_train would choose here."""
        return plan.fitted(ranks, self.memory, self.dtype.itemsize, self.dtype == torch.float16, self.kind == "mps")

    def training_bytes(self, plan: Plan, ranks: int) -> float:
        return plan.peak_bytes(ranks, self.dtype.itemsize, self.dtype == torch.float16, self.kind == "mps")

    def memory_of_a_rank(self, ranks: int) -> float:
        return host_memory() / ranks if self.kind == "cpu" else self.memory

    def check_fits(self, what: str, bytes_for: Callable[[int], float], rows: int, ranks: int) -> None:
        """Refuse a device batch that cannot fit, and name one that should. `bytes_for` takes the rows."""
        memory = self.memory_of_a_rank(ranks)
        if LOWEST_SHARE_OF_ESTIMATE * bytes_for(rows) <= memory:
            return
        # A divisor of the device batch still divides the total batch.
        fitting = [fewer for fewer in range(1, rows) if rows % fewer == 0 and bytes_for(fewer) <= memory]
        raise UserError(
            f"{what} needs about {units.size(bytes_for(rows))} for {rows} row(s) at once, and each of {ranks} rank(s) "
            f"has {units.size(memory)} on {self.name}. "
            + (
                f"Use --device-batch-size={max(fitting)}."
                if fitting
                else "Not even one row fits: take a smaller model."
            )
        )

    def peak_flops_of(self, ranks: int) -> float:
        """Ranks on a CPU share it."""
        return self.peak_flops * ranks if self.kind == "cuda" else self.peak_flops


def named_machine(name: str, gpus: int) -> Machine:
    """One that need not be this one. `speedrun.sh` would install torchao there."""
    if name.lower() not in GPUS:
        raise UserError(f"--gpu {name} is not a card that is known here. {suggest(name.lower(), GPUS)}")
    gpu = GPUS[name.lower()]
    dtype = runtime.dtype_for_capability(gpu.capability)
    return Machine(
        kind="cuda",
        name=gpu.model,
        gpus=gpus,
        memory=gpu.memory,
        dtype=dtype,
        peak_flops=_listed_peak(gpu, dtype),
        bandwidth=gpu.bandwidth,
        capability=gpu.capability,
        has_torchao=True,
        is_here=False,
    )


def this_machine(device_type: str, ranks: int) -> Machine:
    """Also checks that torch can use the driver."""
    device = torch.device(runtime.choose_device_type(device_type, ranks))
    here = runtime.Runtime(device, runtime.choose_dtype(device, training=True))
    is_cuda = device.type == "cuda"
    gpu = find_gpu(here.device_name) if is_cuda else None
    return Machine(
        kind=device.type,
        name=here.device_name,
        gpus=torch.cuda.device_count() if is_cuda else 0,
        memory=here.memory,
        dtype=here.dtype,
        peak_flops=_listed_peak(gpu, here.dtype) if gpu else _measured_peak(device, here.dtype),
        bandwidth=gpu.bandwidth if gpu else UNLISTED_BANDWIDTH[device.type],
        capability=torch.cuda.get_device_capability(device) if is_cuda else (0, 0),
        has_torchao=importlib.util.find_spec("torchao") is not None,
        peak_is_measured=gpu is None,
    )


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _listed_peak(gpu: Gpu, dtype: torch.dtype) -> float:
    """fp32 runs as TF32 at half the 16-bit rate, and before Ampere without the tensor cores."""
    if dtype != torch.float32:
        return gpu.peak_flops
    return gpu.peak_flops / 2 if gpu.capability >= (8, 0) else gpu.peak_flops / 8


def _measured_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOPs a second of the fastest of a few matrix products."""
    size = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
