"""Keys and values of the tokens read so far, so that causal decoding feeds each token once."""

from dataclasses import replace

import torch
from torch import Tensor

from nanochat.model.attention import Layout, any_shape_kernels, rotary, window_rule
from nanochat.model.gpt import GPT


class KVCache:
    """Allocated once and written by position. Rows may differ in length, and grow by different amounts."""

    def __init__(self, model: GPT, rows: int, capacity: int):
        config = model.config
        self.model = model
        self.lengths = [0] * rows
        # One slot more than the capacity, for padding to be written to.
        shape = (config.n_layer, 2, rows, capacity + 1, config.n_kv_head, config.head_dim)
        self.store = torch.zeros(shape, device=model.device, dtype=model.dtype)

    def keep(self, rows: list[int]) -> None:
        self.store, self.lengths = self.store[:, :, rows], [self.lengths[row] for row in rows]

    def last_hidden(self, texts: list[list[int]]) -> Tensor:
        """(B, C) at the last token of each text. Each must continue the text that its row has read so far."""
        model, device = self.model, self.model.device
        fresh = [torch.tensor(text[done:]) for text, done in zip(texts, self.lengths, strict=True)]
        tokens = torch.nn.utils.rnn.pad_sequence(fresh, batch_first=True).to(device)  # (B, T)
        previous = torch.tensor([[text[max(0, n - 1)]] for text, n in zip(texts, self.lengths, strict=True)])
        positions = torch.tensor(self.lengths)[:, None] + torch.arange(tokens.size(1))
        self.lengths = [len(text) for text in texts]
        seen = max(self.lengths)
        # Padding lands past its row's end, where no real token looks, and is overwritten later.
        positions = positions.clamp(max=seen).to(device)
        rows, keys = torch.arange(len(texts), device=device), torch.arange(seen, device=device)

        def remember(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            self.store[layer][:, rows[:, None], positions] = torch.stack([k, v])
            return self.store[layer, 0, :, :seen], self.store[layer, 1, :, :seen]

        masks = {w: window_rule(w, True)(positions[:, None, :, None], keys) for w in set(model.config.windows)}
        layout = Layout(*rotary(model.config, positions, model.dtype), True, [masks[w] for w in model.config.windows])
        layout = replace(layout, continues=positions > 0, previous=previous.to(device), remember=remember)
        with any_shape_kernels():
            return model.hidden(tokens, layout)[rows, [len(new) - 1 for new in fresh]]
