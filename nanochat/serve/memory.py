"""The budget for the memory that batches take beyond the models' weights.

Half of a batch's budget is for its KV cache. The other half is for the tensors of a pass, and between two passes for
the second copy of a cache that changes its shape.
"""

import math
from collections.abc import Sequence

import torch

from nanochat.common.gpus import GIB
from nanochat.inference.batching import tokens_a_batch
from nanochat.inference.forward import slots_needed
from nanochat.inference.sequence import GenerationRequest
from nanochat.model.cache import cache_shape
from nanochat.objectives.language_model import LanguageModel

HOST_BUDGET = 4 * GIB  # of a CPU or a Mac's GPU, whose memory other programs need too
CUDA_FRACTION = 0.75  # of what the weights leave free. The rest is for gaps, CUDA graphs and fragmentation.
ACTIVATIONS_A_TOKEN = 20  # in widths: the MLP's three tensors of four widths, the residual stream, q, k and v
BYTES_A_LOGIT = 20  # the logits, the temporaries of their cap, and the probabilities, all in fp32
BYTES_A_NOISED_LOGIT = 72  # without top-k, every logit also gets noise, through several tensors of 64 bits


def default_budget(device: torch.device) -> float:
    """In bytes, once the models are loaded."""
    if device.type != "cuda":
        return HOST_BUDGET
    with torch.cuda.device(device):
        torch.cuda.empty_cache()  # what loading has freed
        free_bytes, _ = torch.cuda.mem_get_info()
    return CUDA_FRACTION * free_bytes


def max_slots(model: LanguageModel, budget: float) -> float:
    """How many tokens' keys and values the cache may hold."""
    config = model.network.config
    slot_bytes = 2 * config.n_layer * config.kv_dim * model.network.dtype.itemsize
    return budget / 2 / slot_bytes


def fits(model: LanguageModel, requests: Sequence[GenerationRequest], budget: float) -> bool:
    """Whether they can be one batch, even if each runs to its `max_tokens`. Every row is as long as the longest."""
    network = model.network
    longest = max(slots_needed(request, model.objective.lookahead) + len(request.closing) for request in requests)
    if model.objective.causal and math.prod(cache_shape(network, len(requests), longest)) > max_slots(model, budget):
        return False

    # A pass feeds a limited number of tokens, but always one whole text. Each token has a row of two attention masks.
    n_fed = min(len(requests) * longest, max(longest, tokens_a_batch(network.device.type)))
    activations = n_fed * (ACTIVATIONS_A_TOKEN * network.config.n_embd + 2 * longest) * network.dtype.itemsize
    logits = sum(_logit_bytes(model, request) for request in requests)
    return activations + logits <= budget / 2


def _logit_bytes(model: LanguageModel, request: GenerationRequest) -> int:
    sampling = request.sampling
    n_predicted = 1 + model.objective.lookahead if model.objective.causal else min(sampling.block, request.max_tokens)
    each = BYTES_A_LOGIT if sampling.top_k or sampling.temperature == 0 else BYTES_A_NOISED_LOGIT
    return n_predicted * model.network.config.vocab_size * each
