"""nanochat's network, with its tensor names.

It is a pre-norm transformer with rotary embeddings, normed queries and keys, a squared-ReLU MLP and no biases. What it
has beyond that is explained where it appears: the smear, the x0 shortcut, value embeddings, the backout and the logit
cap. The config's `architecture` leaves out those that an earlier nanochat lacked. The network does not know whether it
is causal. The caller says so, in an `AttentionMetadata`.

B is batch, T is time, C is width, V is vocabulary, H is query heads, K is key and value heads, and d is a head's width.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanochat.common.errors import UserError
from nanochat.common.runtime import to_device
from nanochat.model.attention import (
    AttentionMetadata,
    Segments,
    any_shape_kernels,
    attend,
    last_positions,
    make_metadata,
    rotate,
    segment_metadata,
    tile_windows,
)
from nanochat.model.config import SMEAR_CHANNELS, GPTConfig
from nanochat.model.matmul import linear

IGNORE = -1  # a target that is not scored
NORM_EPSILON = 2**-23
_CPU_EPSILON = torch.tensor(NORM_EPSILON, device="cpu")
# A network that is trained with an input and then run without it gives wrong numbers, and no other sign.
WITHOUT_CONDITION = (
    "This network takes a `condition`, and a pass came without one. Its objective must give one in `loss`, "
    "`validation_loss`, `next_input` and `scoring_requests`. A causal objective can be trained with one, but not "
    "scored or decoded."
)
UNDECLARED_CONDITION = (
    "A pass has a `condition` that the network does not expect. Give its objective `conditioned = True`."
)


def norm(x: Tensor) -> Tensor:
    """RMSNorm over the last axis, with no learned scale."""
    if x.requires_grad or not x.is_cpu or x.dtype != torch.float32:
        return torch.rms_norm(x, x.shape[-1:], eps=NORM_EPSILON)
    # A CPU has no fused kernel for it. This is the same in fewer operations, whose number is what decoding costs.
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    mean_square = torch.addcmul(_CPU_EPSILON, length, length, value=1 / x.size(-1))
    return x * mean_square.rsqrt_()


def drop(x: Tensor, probability: float) -> Tensor:
    """Dropout, which draws from torch's global generator. At 0 it runs no operation."""
    return F.dropout(x, probability) if probability else x


def timestep_embedding(t: Tensor, width: int) -> Tensor:
    """(B,) times in [0, 1] -> (B, C) sines and cosines: a `condition` that tells the network t."""
    frequencies = torch.logspace(0, 2, width // 2, device=t.device)
    angles = t[:, None] * frequencies  # (B, C/2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class Linear(nn.Linear):
    """No bias. The weight stays in fp32, and is cast to the input's dtype on use."""

    def __init__(self, in_features: int, out_features: int):
        super().__init__(in_features, out_features, bias=False)

    def reset_parameters(self) -> None:
        """Left to GPT.initialize, whose order of random draws is nanochat's."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype != input.dtype:
            return linear(input, weight.to(input.dtype))
        return linear(input, weight)


class Embedding(nn.Module):
    """Stored in bf16 when computing in bf16, and otherwise in fp32: fp16 has too little range for its gradients."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype):
        super().__init__()
        self.dtype = dtype
        stored_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self.weight = nn.Parameter(torch.empty(rows, width, dtype=stored_dtype))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight).to(self.dtype)


class Attention(nn.Module):
    def __init__(self, config: GPTConfig, layer_index: int):
        super().__init__()
        self.layer_index = layer_index
        self.head_dim = config.head_dim
        self.architecture = config.architecture
        self.c_q = Linear(config.n_embd, config.n_embd)
        self.c_k = Linear(config.n_embd, config.kv_dim)
        self.c_v = Linear(config.n_embd, config.kv_dim)
        self.c_proj = Linear(config.n_embd, config.n_embd)
        has_value_embedding = layer_index in config.value_embedding_layers
        self.ve_gate = Linear(self.architecture.ve_gate_channels, config.n_kv_head) if has_value_embedding else None

    def keys_and_values(
        self, x: Tensor, value_embedding: Tensor | None, metadata: AttentionMetadata
    ) -> tuple[Tensor, Tensor]:
        """(B, T, K, d) each. With a KV cache, they include the earlier tokens' too."""
        batch, length, _ = x.shape
        k = norm(rotate(self.c_k(x), metadata))
        v = self.c_v(x).view(batch, length, -1, self.head_dim)
        if self.ve_gate is not None and value_embedding is not None:
            # Value embeddings: every other layer has an embedding table of its own, whose row for the token is added
            # to the values. That is many parameters for almost no FLOPs. A gate says how much of it each head takes.
            gate = torch.sigmoid(self.ve_gate(x[..., : self.architecture.ve_gate_channels]))  # (B, T, K)
            v = torch.addcmul(v, gate[..., None], value_embedding.view_as(v), value=self.architecture.ve_gate_range)
        if metadata.update_kv:
            return metadata.update_kv(self.layer_index, k, v)
        return k, v

    def forward(self, x: Tensor, value_embedding: Tensor | None, metadata: AttentionMetadata) -> Tensor:
        querying = x
        if metadata.n_outputs:  # the other positions only give keys and values
            querying = last_positions(x, metadata.n_outputs[self.layer_index])
        q = norm(rotate(self.c_q(querying), metadata))  # (B, T, H, d)
        k, v = self.keys_and_values(x, value_embedding, metadata)
        y = attend(q, k, v, metadata.masks[self.layer_index], metadata.causal, self.architecture.qk_scale)  # like q
        return self.c_proj(y.flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.c_fc = Linear(width, 4 * width)
        self.c_proj = Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.relu(self.c_fc(x)).square())


class Layer(nn.Module):
    def __init__(self, config: GPTConfig, layer_index: int):
        super().__init__()
        self.attn = Attention(config, layer_index)
        self.mlp = MLP(config.n_embd)

    def forward(
        self, x: Tensor, value_embedding: Tensor | None, metadata: AttentionMetadata, dropout: float = 0.0
    ) -> Tensor:
        attended = self.attn(norm(x), value_embedding, metadata)
        x = last_positions(x, attended.size(1)) + drop(attended, dropout)
        return x + drop(self.mlp(norm(x)), dropout)


class DraftHead(nn.Module):
    """A small recurrent network whose state stands in for the transformer's output. See `objectives/draft.py`."""

    def __init__(self, width: int):
        super().__init__()
        self.direct = Linear(3 * width, width)
        self.up = Linear(3 * width, 4 * width)
        self.down = Linear(4 * width, width)

    def forward(self, slot: Tensor, embedded: Tensor, state: Tensor) -> Tensor:
        """(N, C) each: h_j, the embedding of token j - 1, and s_{j-1}. Returns s_j, which predicts token j."""
        z = torch.cat([slot, embedded, state], dim=-1)  # (N, 3C)
        return norm(slot + self.direct(z) + self.down(F.relu(self.up(z)).square()))


class Transformer(nn.Module):
    """Only here to give tensors their names: transformer.wte and transformer.h."""

    def __init__(self, config: GPTConfig, dtype: torch.dtype):
        super().__init__()
        self.wte = Embedding(config.input_rows, config.n_embd, dtype)
        self.h = nn.ModuleList(Layer(config, index) for index in range(config.n_layer))


class GPT(nn.Module):
    """Built empty: call `initialize` or `load_state_dict`. `hidden` and then `logits` are the forward pass."""

    def __init__(self, config: GPTConfig, device: torch.device, dtype: torch.dtype):
        """`dtype` is that of the activations."""
        super().__init__()
        self.config = config
        self.device = device
        self.dtype = dtype
        with device:
            self.transformer = Transformer(config, dtype)
            self.lm_head = Linear(config.n_embd, config.output_rows)
            if config.architecture.x0_shortcut:
                self.resid_lambdas = nn.Parameter(torch.empty(config.n_layer))
                self.x0_lambdas = nn.Parameter(torch.empty(config.n_layer))
            if config.architecture.smear_and_backout:
                self.smear_gate = Linear(SMEAR_CHANNELS, 1)
                self.smear_lambda = nn.Parameter(torch.empty(1))
                self.backout_lambda = nn.Parameter(torch.empty(1))
            self.value_embeds = nn.ModuleDict()
            for index in config.value_embedding_layers:
                self.value_embeds[str(index)] = Embedding(config.input_rows, config.kv_dim, dtype)
            self.draft_head = DraftHead(config.n_embd) if config.draft_head else None

        self.dropout = 0.0  # of the embeddings, and of what attention and the MLP add. Pretraining sets it.
        # The kernels for training. `speedups.accelerate` sets them, once it has seen them work.
        self.sparse_masks = False  # FlexAttention, which needs `compile`
        self.flash3: Callable[..., Tensor] | None = None
        self.head_losses = head_losses
        self._plain_metadata: dict[tuple[int, bool], AttentionMetadata] = {}  # by length and causality
        self._last_segments: tuple[Segments, AttentionMetadata] | None = None

    @torch.no_grad()
    def initialize(self, seed: int) -> "GPT":
        """nanochat's initial weights. Each layer starts as the identity, because its projections are zero."""
        rng = torch.Generator(self.device).manual_seed(seed)
        limit = (3 / self.config.n_embd) ** 0.5  # uniform up to this has a variance of 1 / C

        def fp32_like(weight: Tensor) -> Tensor:
            return torch.empty_like(weight, dtype=torch.float32)  # for the same draws whatever the stored dtype

        wte = self.transformer.wte.weight
        wte.copy_(fp32_like(wte).normal_(0, 0.8, generator=rng))
        self.lm_head.weight.normal_(0, 0.001, generator=rng)
        layers = [cast(Layer, layer) for layer in self.transformer.h]
        for layer in layers:
            layer.attn.c_q.weight.uniform_(-limit, limit, generator=rng)
            layer.attn.c_k.weight.uniform_(-limit, limit, generator=rng)
            layer.attn.c_v.weight.uniform_(-limit, limit, generator=rng)
            layer.attn.c_proj.weight.zero_()
            layer.mlp.c_fc.weight.uniform_(-0.4 * limit, 0.4 * limit, generator=rng)
            layer.mlp.c_proj.weight.zero_()
        if self.config.architecture.smear_and_backout:
            self.smear_gate.weight.uniform_(0, 0.02, generator=rng)
            self.smear_lambda.zero_()
            self.backout_lambda.fill_(0.2)
        for weight in self.value_embeds.parameters():
            weight.copy_(fp32_like(weight).uniform_(-limit, limit, generator=rng))
        for layer in layers:
            if layer.attn.ve_gate is not None:
                layer.attn.ve_gate.weight.uniform_(0, 0.02, generator=rng)
        if self.draft_head is not None:  # it starts by passing its slot's state through
            up_limit = 0.4 * limit / 3**0.5  # as in the MLP, for three times the inputs
            self.draft_head.up.weight.uniform_(-up_limit, up_limit, generator=rng)
            self.draft_head.direct.weight.zero_()
            self.draft_head.down.weight.zero_()
        if self.config.architecture.x0_shortcut:
            depth = torch.linspace(0, 1, self.config.n_layer, dtype=torch.float64)  # from the first layer to the last
            self.resid_lambdas.copy_(1.15 - 0.10 * depth)
            self.x0_lambdas.copy_(0.20 - 0.15 * depth)
        return self

    # The forward pass

    def hidden(
        self,
        tokens: Tensor,
        metadata: AttentionMetadata,
        condition: Tensor | None = None,
        keys_only: bool = False,
        dropout: float = 0.0,
    ) -> Tensor:
        """(B, T) -> (B, T, C), ready for `logits`. With `keys_only`, it stops at the last layer's keys.

        `condition` is a (B, C) extra input, such as `timestep_embedding`. It is added to every token's embedding.
        After `prune_metadata`, x gets shorter from layer to layer, and only the last positions are returned.
        """
        if self.config.conditioned != (condition is not None):
            raise UserError(WITHOUT_CONDITION if self.config.conditioned else UNDECLARED_CONDITION)
        architecture = self.config.architecture
        embedded = norm(self.transformer.wte(tokens))  # (B, T, C)
        if architecture.smear_and_backout:
            embedded = self._smear(embedded, metadata)
        x0 = drop(embedded, dropout)  # the first layer's input. It is not diffusion's x_0.
        if condition is not None:
            x0 = x0 + condition[:, None].to(self.dtype)

        x = x0
        if architecture.x0_shortcut:
            resid_lambdas = self.resid_lambdas.unbind()
            x0_lambdas = self.x0_lambdas.unbind()
        for index, layer in enumerate(self.transformer.h):
            tokens = last_positions(tokens, x.size(1))
            x0 = last_positions(x0, x.size(1))
            value_embedding = self.value_embeds[str(index)](tokens) if str(index) in self.value_embeds else None
            if architecture.x0_shortcut:  # each layer rescales the residual stream, and gets some of x0 afresh
                x = resid_lambdas[index] * x + x0_lambdas[index] * x0
            if keys_only and index == self.config.n_layer - 1:
                keys, _ = cast(Layer, layer).attn.keys_and_values(norm(x), value_embedding, metadata)
                return keys
            x = layer(x, value_embedding, metadata, dropout)
            if index == self.config.n_layer // 2:
                middle = x
        if architecture.smear_and_backout:
            x = self._back_out(x, middle)
        return norm(x)

    def _smear(self, embedded: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Each token takes in a gated fraction of the embedding before it, which gives it bigrams for free."""
        gate = self.smear_lambda.to(self.dtype) * torch.sigmoid(self.smear_gate(embedded[..., :SMEAR_CHANNELS]))
        if metadata.previous is None:
            previous = F.pad(embedded[:, :-1], (0, 0, 1, 0))
        else:
            has_previous = metadata.previous >= 0  # (B, T)
            previous = norm(self.transformer.wte(metadata.previous.clamp_min(0))) * has_previous[..., None]
        return embedded + gate * previous

    def _back_out(self, x: Tensor, middle: Tensor) -> Tensor:
        """Some of the middle layer's output is subtracted, to take low-level features out of the logits."""
        backout = self.backout_lambda.to(self.dtype)
        if self.config.n_layer <= 2:
            # The middle layer is the last, so the norm undoes the backout. Its gradient would be rounding error alone,
            # which AdamW makes into full steps. This makes the gradient exactly 0.
            backout = backout.detach() + 0 * backout
        return x - backout * last_positions(middle, x.size(1))

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., C) -> (..., V) in fp32. The output layer's further rows are only padding."""
        logits = self.lm_head(hidden)[..., : self.config.vocab_size].float()
        # The logit cap: tanh leaves small logits as they are, and keeps all within ±cap, which steadies training.
        cap = self.config.architecture.logit_cap
        return cap * torch.tanh(logits / cap)

    def forward(self, tokens: Tensor, metadata: AttentionMetadata, condition: Tensor | None = None) -> Tensor:
        """`hidden` for fixed shapes. Scoring and decoding, whose shapes vary, do not call this, and never compile."""
        dropout = self.dropout if torch.is_grad_enabled() else 0.0  # validation comes here too, without gradients
        return self.hidden(tokens, metadata, condition, dropout=dropout)

    def keys_and_values(self, tokens: Tensor, metadata: AttentionMetadata) -> dict[int, tuple[Tensor, Tensor]]:
        """Each layer's, for later tokens to look at."""
        by_layer = {}

        def record(layer_index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            by_layer[layer_index] = (k, v)
            return k, v

        with any_shape_kernels():
            self.hidden(tokens, replace(metadata, update_kv=record), keys_only=True)
        return by_layer

    # Attention metadata

    def attention_metadata(
        self, length: int, causal: bool, lengths: Tensor | None = None, training: bool = False
    ) -> AttentionMetadata:
        """For rows that are one text each. The masks are dense, unless they are for the `training` kernels."""
        if not training:
            return make_metadata(self.config, length, causal, self.device, self.dtype, lengths)
        metadata = make_metadata(
            self.config, length, causal, self.device, self.dtype, lengths, self.sparse_masks, self.flash3
        )
        return tile_windows(self.config, metadata)

    def training_metadata(self, length: int, causal: bool, segments: Segments | None) -> AttentionMetadata:
        """With the training kernels' masks, which take time to make and so are kept. `segments` is on the host."""
        if segments is None:
            if (length, causal) not in self._plain_metadata:
                self._plain_metadata[length, causal] = self.attention_metadata(length, causal, training=True)
            return self._plain_metadata[length, causal]
        # The micro-batches of a step often differ only in their tokens.
        if self._last_segments is None or not segments.has_masks_of(self._last_segments[0]):
            on_device = Segments(*(to_device(tensor, self.device) for tensor in segments if tensor is not None))
            self._last_segments = (segments, segment_metadata(self.config, on_device, self.dtype, self.sparse_masks))
        _, metadata = self._last_segments
        return replace(metadata, previous=to_device(segments.previous, self.device))

    def forget_metadata(self) -> None:
        """After the kernels have changed."""
        self._plain_metadata = {}
        self._last_segments = None

    # Speed

    def compile(self, *args: Any, **options: Any) -> None:
        """Compile `forward`, and apart from it the output layer with its loss, which runs a chunk at a time."""
        super().compile(*args, **options)
        self.head_losses = torch.compile(head_losses, *args, **options)

    def freeze(self) -> None:
        """For inference only: cast the matrices once, rather than on every use. The results are the same."""
        self.requires_grad_(False)
        for module in self.modules():
            if isinstance(module, Linear):
                module.to(self.dtype)


def head_losses(network: GPT, hidden: Tensor, targets: Tensor) -> Tensor:
    """(N, C) -> (N,) cross-entropies. The targets are (N,) tokens, or the (N, C) outputs of a teacher."""
    if targets.is_floating_point():
        with torch.no_grad():
            teacher = network.logits(targets).softmax(-1)  # (N, V)
        return F.cross_entropy(network.logits(hidden), teacher, reduction="none")
    return F.cross_entropy(network.logits(hidden), targets, ignore_index=IGNORE, reduction="none")
