"""A model under evaluation, with what a table must say about it and what identifies its results."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch

from nanochat.data.tokenizer import Tokenizer
from nanochat.evals.core import Encode
from nanochat.evals.hf import HuggingFaceModel
from nanochat.files import file_digest, json_digest
from nanochat.objectives.scoring import Scorer
from nanochat.runtime import Runtime
from nanochat.train.checkpoint import Checkpoint


@dataclass(frozen=True)
class Subject:
    name: str
    scorer: Scorer
    encode: Encode
    digest: str  # of the weights, their config and the tokenizer
    forward_flops: float  # a token, roughly
    facts: dict[str, Any]  # objective, recipe, context and, where known, step, tokens, epochs and training FLOPs
    tokenizer: Tokenizer | None = None  # ours, if the model reads it. Only then can it be scored on the shards' rows.


def from_checkpoint(checkpoint: Checkpoint, runtime: Runtime) -> Subject:
    tokenizer = Tokenizer.load()
    objective = checkpoint.load(tokenizer, runtime)
    meta, config = checkpoint.meta, checkpoint.config
    flops_per_token = config.flops_per_token(objective.causal)
    tokens = checkpoint.step * meta["total_batch_size"] if "total_batch_size" in meta else None
    facts = {
        "objective": checkpoint.objective,
        "recipe": objective.recipe,
        "context": config.sequence_len,
        "step": checkpoint.step,
        "tokens": tokens,
        "training_flops": tokens and tokens * flops_per_token,
        "epochs": meta.get("epochs"),
        "epochs_begun": meta.get("dataloader_state_dict", {}).get("epoch"),  # all that nanochat's own files say
    }
    digest = json_digest([file_digest(checkpoint.model_path), config.to_json(), checkpoint.objective, tokenizer.digest])
    return Subject(checkpoint.tag, objective, tokenizer.encode_document, digest, flops_per_token / 3, facts, tokenizer)


def from_hugging_face(path: str, runtime: Runtime) -> Subject:
    scorer = HuggingFaceModel(path, runtime)
    weights = hashlib.sha256()
    for tensor in scorer.model.state_dict().values():
        weights.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    digest = json_digest([weights.hexdigest(), scorer.model.config.to_json_string(), scorer.tokenizer.get_vocab()])
    facts = {"objective": "ar", "recipe": "AR (Hugging Face)", "context": scorer.context}
    return Subject(path, scorer, scorer.encode_document, digest, 2 * scorer.model.num_parameters(), facts)
