"""CUDA graphs for decoding: a small pass spends its time launching kernels, and a graph launches them as one."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

GRAPH_DEVICES = ("cuda",)  # where shapes are rounded up to a few sizes
MOST_GRAPHS = 256  # of one function. Sampling settings are among the constants, and users can vary them without end.
CAPTURING = threading.Lock()  # torch allows one capture at a time in a process


def bucket(size: int, smallest: int = 1) -> int:
    """The next power of two, and at least `smallest`."""
    return max(smallest, 2 ** (size - 1).bit_length())


class CapturedGraph(NamedTuple):
    """A replay reads and writes the very tensors that the graph was captured with."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Tensor


class Graphs:
    """The graphs of one function: one for each shape of its tensors and each value of its other arguments."""

    captures: ClassVar[int] = 0  # in this process. A timing during which it grew includes a capture.

    def __init__(self, device: torch.device):
        self.device = device
        self.enabled = device.type in GRAPH_DEVICES
        self.captured: dict[tuple[Hashable, ...], CapturedGraph] = {}
        # Made by the first capture. Graphs that are captured on one stream can share a pool of memory.
        self.stream: torch.cuda.Stream | None = None
        self.pool: Any = None

    def call(self, function: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
        """`function(*arguments)`, whose tensors come first, and may be on the host. The next call overwrites it."""
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        constants = arguments[len(tensors) :]
        if self.device.type != "cuda":
            return function(*(tensor.to(self.device) for tensor in tensors), *constants)
        key = (*(tensor.shape for tensor in tensors), *constants)
        with torch.cuda.device(self.device):
            if key not in self.captured:
                with CAPTURING:
                    inputs = [tensor.to(self.device, copy=True) for tensor in tensors]
                    self.captured[key] = self._capture(function, inputs, constants)
                    Graphs.captures += 1
                    if len(self.captured) > MOST_GRAPHS:
                        del self.captured[next(iter(self.captured))]  # the oldest
            captured = self.captured[key]
            for graph_input, tensor in zip(captured.inputs, tensors, strict=True):
                graph_input.copy_(tensor)
            captured.graph.replay()
        return captured.result

    def _capture(
        self, function: Callable[..., Tensor], inputs: list[Tensor], constants: tuple[Hashable, ...]
    ) -> CapturedGraph:
        if self.stream is None:
            self.stream = torch.cuda.Stream()
            self.pool = torch.cuda.graph_pool_handle()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            function(*inputs, *constants)  # libraries set themselves up on first use, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        # thread_local: the server's other workers, and NCCL's watchdog, go on meanwhile.
        with torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"):
            result = function(*inputs, *constants)
        return CapturedGraph(graph, inputs, result)
