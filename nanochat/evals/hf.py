"""A Hugging Face causal model behind the same scoring interface, so that GPT-2 can stand in a table."""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nanochat.common.errors import UserError
from nanochat.common.files import json_digest
from nanochat.common.runtime import Runtime
from nanochat.inference.batching import PaddedRows, pad_right
from nanochat.inference.scoring import Scorer, Scoring, ScoringRequest, ScoringRules, Span
from nanochat.model.attention import any_shape_kernels
from nanochat.objectives.ar import next_token_request


class HuggingFaceModel(ScoringRules):
    """It is scored as an AR model is, but on no more of a prompt's end than fits its context."""

    def __init__(self, path: str, runtime: Runtime):
        """`path` is a name on the hub, or a folder."""
        from transformers import AutoModelForCausalLM, AutoTokenizer

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
            # Always fp32: GPT-2's logits lie near -100, where bf16 values are 0.5 apart.
            network = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"Could not load {path}: {cause}\nGive a causal model's hub name or folder.") from error
        self.device = runtime.device
        self.network = network.to(self.device).eval()
        self.context: int = getattr(network.config, "max_position_embeddings", 2**30)
        self.bos = self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id
        self.scorer = Scorer(self, PaddedRows(self._logits, self.device))

    def digest(self) -> str:
        """Of the weights, their config and the vocabulary."""
        weights = hashlib.sha256()
        for tensor in self.network.state_dict().values():
            weights.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return json_digest([weights.hexdigest(), self.network.config.to_json_string(), self.tokenizer.get_vocab()])

    def encode_document(self, text: str) -> list[int]:
        return [self.bos, *self.tokenizer.encode(text, add_special_tokens=False, verbose=False)]

    def describe_scoring(self, scoring: Scoring) -> str:
        return f"exact, last {self.context} tokens"

    def scoring_requests(self, span: Span, scoring: Scoring) -> Iterator[ScoringRequest]:
        first = max(0, len(span.tokens) - self.context)
        if first >= span.start:
            raise UserError(f"An answer is longer than the model's {self.context} tokens. Leave its task out.")
        yield next_token_request(span, first)

    def _logits(
        self, texts: list[np.ndarray], rows: np.ndarray, positions: np.ndarray, conditions: Tensor | None
    ) -> Tensor:
        """(N, V): the logits at `positions[i]` of the text `rows[i]`."""
        tokens = pad_right(texts).to(self.device)  # (B, T)
        from_end = positions - tokens.size(1)  # negative, since only the last logits are computed
        n_last = -int(from_end.min())
        # Padding is on the right, where a causal model never looks, so the mask can be all ones.
        with any_shape_kernels():
            output = self.network(tokens, attention_mask=torch.ones_like(tokens), logits_to_keep=n_last)
        return output.logits[rows, from_end]
