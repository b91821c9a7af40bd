"""Models that know a few sentences exactly, so that the right filling of a gap is known."""

from dataclasses import replace

import numpy as np
import torch
from helpers import CPU, Stub, random_model

from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import Engine
from nanochat.inference.batching import PaddedRows
from nanochat.inference.scoring import Scorer
from nanochat.objectives.mdlm import MaskedDiffusion

SENTENCES = ["Mia lives in Oslo.", "Mia likes to eat a lot of rice.", "Tom lives far away from Rome."]
WORDS = Tokenizer.train(SENTENCES * 9, 400)  # every word is a token
DOCUMENTS = [[*WORDS.encode_document(sentence), *[WORDS.bos] * 99] for sentence in SENTENCES]


def distribution(tokens):
    """Even over `tokens`, with a little left for all the others."""
    counts = np.bincount(np.array(tokens, int), minlength=WORDS.vocab_size) + 1e-6
    return counts / counts.sum()


def documents_with(text):
    """Those that have these tokens in these places. Any may stand under a mask."""
    known = [(position, token) for position, token in enumerate(text) if token < WORDS.vocab_size]
    return [each for each in DOCUMENTS if all(each[position] == token for position, token in known)]


def bidirectional(shift=False):
    def probabilities(text):
        matching = documents_with(text)
        return [distribution([each[position + shift] for each in matching]) for position in range(len(text))]

    stub = Stub(WORDS.vocab_size, probabilities)
    stub.objective = MaskedDiffusion(stub.objective.config, replace(stub.objective.recipe, shift=shift))
    stub.scorer = replace(stub.scorer, rules=stub.objective)
    return Engine("base/diffusion", stub, WORDS, is_chat=False)


def fill_in_middle():
    model = random_model("block", WORDS.vocab_size, seq_len=512, fim_share=0.5, draft_head=False)
    _, suffix_marker, _, text_marker = model.objective.fim_prompt(WORDS.bos, [], [0])

    def next_token(text):
        if suffix_marker not in text:
            return distribution([each[len(text)] for each in documents_with(text)])
        suffix = text[2 : text.index(text_marker)]
        written = [WORDS.bos, *text[text.index(text_marker) + 1 :]]
        choices = []
        for each in documents_with(written):
            ends = [end for end in range(len(written), 20) if each[end : end + len(suffix)] == suffix]
            choices += [WORDS.bos if end == len(written) else each[len(written)] for end in ends]
        return distribution(choices)

    def logits(texts, rows, positions, conditions=None):
        seen = [list(map(int, texts[row][: position + 1])) for row, position in zip(rows, positions, strict=True)]
        return torch.tensor(np.log([next_token(text) for text in seen]), dtype=torch.float32)

    def forward(states, inputs):
        return logits([each.tokens for each in inputs], range(len(inputs)), [each.positions[0] for each in inputs])

    model.new_forward = lambda: forward
    model.causal_stream.scorer = Scorer(model.causal_stream.objective, PaddedRows(logits, CPU.device))
    return Engine("base/block", model, WORDS, is_chat=False)
