"""--init-from: pretraining that starts from an AR model, usually to turn it into a diffusion model."""

import torch

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.checkpoint.meta import Inherited
from nanochat.common.errors import UserError
from nanochat.model.gpt import GPT
from nanochat.objectives import DEFAULT_OBJECTIVE


def shape_flags(parent: Checkpoint) -> dict[str, int | str]:
    """The settings that give this model's network."""
    config = parent.config
    return {
        "depth": config.n_layer,
        "aspect_ratio": parent.meta.get("user_config", {}).get("aspect_ratio", config.n_embd // config.n_layer),
        "head_dim": config.head_dim,
        "max_seq_len": config.sequence_len,
        "window_pattern": config.window_pattern,
    }


@torch.no_grad()
def take_weights(network: GPT, parent: Checkpoint) -> None:
    """Copy the parent's weights. The embeddings' rows past the vocabulary, such as the mask's, stay as they are.

    So does a draft head, which the parent lacks.
    """
    if parent.objective != DEFAULT_OBJECTIVE:
        raise UserError(f"--init-from needs an AR model, and {parent.name} is not one. Name another.")
    for key in ("n_layer", "n_embd", "n_head", "n_kv_head"):
        theirs = getattr(parent.config, key)
        ours = getattr(network.config, key)
        if theirs != ours:
            raise UserError(f"{parent.tag} has {key} {theirs}, and these flags give {ours}. Leave the shape to it.")
    weights = network.state_dict()
    for name, parent_weight in parent.network_weights().items():
        is_embedding = "wte" in name or "value_embeds" in name
        rows = network.config.vocab_size if is_embedding else len(parent_weight)
        weights[name][:rows] = parent_weight[:rows]


def inherited_from(parent: Checkpoint) -> Inherited:
    """The parent's training, with whatever it inherited in turn. Comparisons count it as the new model's own."""
    earlier = parent.meta.get("inherited") or Inherited(flops=0, tokens=0)
    flops, _ = parent.flops()
    tokens = parent.step * parent.meta.get("total_batch_size", 0)
    inherited = Inherited(
        tag=parent.tag,
        source=parent.source,
        sha256=parent.digest,
        step=parent.step,
        flops=earlier["flops"] + flops,
        tokens=earlier["tokens"] + tokens,
    )
    if parent.source != "base" or not parent.has_training_on_record:
        inherited["unknown"] = True
    return inherited
