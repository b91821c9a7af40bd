"""Tiny random checkpoints of nanochat's earlier revisions, and each revision's forward pass, written out in fp64."""

import json
import pickle
from typing import NamedTuple

import torch
import torch.nn.functional as F

STEP = 150
LAYERS = 3
HEADS = 2
WIDTH = 32


class Revision(NamedTuple):
    has_lambdas: bool
    gate_channels: int
    gate_range: int
    rotary_base: int
    qk_scale: float
    short_windows: dict[int, int]  # by the context. Without any, it has no long window either.


REVISIONS = {
    "2025": Revision(False, 0, 0, 10_000, 1.0, {}),
    "2026-01-11": Revision(True, 0, 0, 10_000, 1.0, {64: 32, 512: 256, 2048: 1024}),
    "2026-01-16": Revision(True, 32, 2, 10_000, 1.0, {64: 32, 512: 256, 2048: 1024}),
    "2026-03-09": Revision(True, 12, 3, 100_000, 1.15, {64: 128, 512: 256, 2048: 768}),
}


def random_weights(name, vocab_size):
    """As nanochat stored them: the embeddings in bf16, and in 2025 without padding."""
    revision = REVISIONS[name]
    rng = torch.Generator().manual_seed(0)
    rows = vocab_size if name == "2025" else -(-vocab_size // 64) * 64

    def matrix(n_rows, n_columns):
        return torch.randn(n_rows, n_columns, generator=rng) / n_columns**0.5

    weights = {"transformer.wte.weight": matrix(rows, WIDTH).bfloat16(), "lm_head.weight": 2 * matrix(rows, WIDTH)}
    if revision.has_lambdas:
        weights["resid_lambdas"] = 0.5 + torch.rand(LAYERS, generator=rng)
        weights["x0_lambdas"] = torch.rand(LAYERS, generator=rng)
    for layer in range(LAYERS):
        prefix = f"transformer.h.{layer}"
        for part in ("c_q", "c_k", "c_v", "c_proj"):
            weights[f"{prefix}.attn.{part}.weight"] = matrix(WIDTH, WIDTH)
        weights[f"{prefix}.mlp.c_fc.weight"] = matrix(4 * WIDTH, WIDTH)
        weights[f"{prefix}.mlp.c_proj.weight"] = matrix(WIDTH, 4 * WIDTH)
        if revision.gate_channels and layer != 1:
            weights[f"{prefix}.attn.ve_gate.weight"] = matrix(HEADS, revision.gate_channels)
            weights[f"value_embeds.{layer}.weight"] = (5 * matrix(rows, WIDTH)).bfloat16()
    return weights


def write_flat(folder, name, tokenizer, stage="base", context=64):
    """A folder in the hub's layout, with the metadata that this stage wrote in 2025. Returns the folder."""
    config = {"sequence_len": context, "vocab_size": tokenizer.vocab_size, "n_layer": LAYERS}
    config |= {"n_head": HEADS, "n_kv_head": HEADS, "n_embd": WIDTH}
    if name != "2025":
        config["window_pattern"] = "SSSL"
    flags = {"depth": LAYERS, "max_seq_len": context, "total_batch_size": 4 * context}
    of_stage = {
        "base": {"step": STEP, "val_bpb": 3.3, "user_config": flags, "device_batch_size": 2, "max_seq_len": context},
        "sft": {"step": STEP, "val_loss": 1.0, "mmlu_acc": 0.3},
        "rl": {},
    }
    folder.mkdir(parents=True)
    (folder / f"meta_{STEP:06d}.json").write_text(json.dumps(of_stage[stage] | {"model_config": config}))
    torch.save(random_weights(name, tokenizer.vocab_size), folder / f"model_{STEP:06d}.pt")
    (folder / "tokenizer.pkl").write_bytes(pickle.dumps(tokenizer.encoding))
    return folder


def logits(name, vocab_size, tokens, context=64, cap=15):
    """(T, V) for a list of ids, by the model that `write_flat` writes. It shares no code with the package."""
    revision = REVISIONS[name]
    weights = {key: tensor.double() for key, tensor in random_weights(name, vocab_size).items()}
    head_dim = WIDTH // HEADS
    positions = torch.arange(len(tokens))
    distances = positions[:, None] - positions
    angles = positions[:, None, None] * revision.rotary_base ** (-torch.arange(0, head_dim, 2).double() / head_dim)

    def norm(x):
        return F.rms_norm(x, x.shape[-1:], eps=2**-23)

    def heads(x):
        return x.view(len(tokens), HEADS, head_dim)

    def query_or_key(x):
        a, b = heads(x).chunk(2, dim=-1)
        turned = torch.cat([a * angles.cos() + b * angles.sin(), b * angles.cos() - a * angles.sin()], dim=-1)
        return revision.qk_scale * norm(turned)

    x0 = norm(weights["transformer.wte.weight"][tokens])
    x = x0
    for layer in range(LAYERS):
        prefix = f"transformer.h.{layer}"
        if revision.has_lambdas:
            x = weights["resid_lambdas"][layer] * x + weights["x0_lambdas"][layer] * x0
        h = norm(x)
        q = query_or_key(h @ weights[f"{prefix}.attn.c_q.weight"].T)
        k = query_or_key(h @ weights[f"{prefix}.attn.c_k.weight"].T)
        v = heads(h @ weights[f"{prefix}.attn.c_v.weight"].T)
        if f"value_embeds.{layer}.weight" in weights:
            gate = torch.sigmoid(h[:, : revision.gate_channels] @ weights[f"{prefix}.attn.ve_gate.weight"].T)
            v = v + revision.gate_range * gate[..., None] * heads(weights[f"value_embeds.{layer}.weight"][tokens])
        sees = distances >= 0
        if revision.short_windows:
            sees &= distances <= (context if layer == LAYERS - 1 else revision.short_windows[context])
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(~sees, -torch.inf) / head_dim**0.5
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)
        x = x + attended @ weights[f"{prefix}.attn.c_proj.weight"].T
        widened = F.relu(norm(x) @ weights[f"{prefix}.mlp.c_fc.weight"].T).square()
        x = x + widened @ weights[f"{prefix}.mlp.c_proj.weight"].T
    return cap * torch.tanh(norm(x) @ weights["lm_head.weight"][:vocab_size].T / cap)
