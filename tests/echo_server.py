"""The real web application in a thread, with models whose replies are known: they repeat the last user message."""

import time
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from helpers import Stub, random_model, scripted_ar

from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import Engine
from nanochat.inference.sampling import BLOCK
from nanochat.objectives.mdlm import MaskedDiffusion
from nanochat.serve.config import RequestDefaults, ServerConfig
from nanochat.serve.server import in_background, make_service

VOCAB_SIZE = 265  # the bytes and the special tokens
BYTES = Tokenizer.train([""], VOCAB_SIZE)
SPECIAL = BYTES.special


class EchoServer(NamedTuple):
    address: str
    diffusion: Stub  # its `inputs` are the texts of all its passes


def last_index(tokens, token):
    return len(tokens) - 1 - tokens[::-1].index(token)


def wanted_text(tokens):
    """What should stand at each position, and at least one more. A message that starts with "slow" takes its time.

    With a pinned end or outside a chat, gaps are filled with #, so that rewriting shows.
    """
    hashes = [ord("#")] * (len(tokens) + 1)
    if SPECIAL["assistant_start"] not in tokens:
        return hashes
    prompt = tokens[: last_index(tokens, SPECIAL["assistant_start"]) + 1]
    message = prompt[last_index(prompt, SPECIAL["user_start"]) + 1 : last_index(prompt, SPECIAL["user_end"])]
    if bytes(message).startswith(b"slow"):
        time.sleep(0.05)
    ends_a_block = (len(tokens) - len(prompt)) % BLOCK == 0  # an end token there is EOS padding, and not pinned
    if tokens[-1] == SPECIAL["assistant_end"] and not ends_a_block:
        return hashes
    return prompt + message + [SPECIAL["assistant_end"]] * len(tokens)


class FourStepDiffusion(MaskedDiffusion):
    chat_defaults = {"order": "ancestral", "steps": 4}


def echoing_diffusion():
    def probabilities(tokens):
        table = np.zeros((len(tokens), VOCAB_SIZE))
        table[range(len(tokens)), wanted_text(tokens)[: len(tokens)]] = 1
        return table

    model = Stub(VOCAB_SIZE, probabilities)
    model.objective = FourStepDiffusion(model.objective.config, model.objective.recipe)
    return model


def echoing_block():
    """Its denoiser takes every "r" for a "?", and its clean stream is right."""

    def forward(states, inputs):
        predictions = []
        for each in inputs:
            n_clean = len(each.tokens) - each.noisy
            wanted = wanted_text(each.tokens[:n_clean])
            for position in each.positions:
                token = wanted[position + 1]
                slips = position >= n_clean and token == ord("r")
                predictions.append(ord("?") if slips else token)
        return torch.eye(VOCAB_SIZE)[predictions].log()

    model = random_model("block", VOCAB_SIZE, seq_len=512, draft_head=False, fim_share=0)
    model.new_forward = lambda: forward
    return model


@contextmanager
def serve(api_key=None, with_block=False, **limits):
    diffusion = echoing_diffusion()
    ar = scripted_ar(random_model("ar", VOCAB_SIZE, seq_len=512), wanted_text)
    engines = [
        Engine("diffusion", diffusion, BYTES, is_chat=True, examples=["<i>An example</i>"]),
        Engine("ar", ar, BYTES, is_chat=True),
        Engine("base/diffusion", diffusion, BYTES, is_chat=False),
    ]
    if with_block:
        engines.append(Engine("block", echoing_block(), BYTES, is_chat=True))
    with serve_engines(engines, api_key, **limits) as address:
        yield EchoServer(address, diffusion)


@contextmanager
def serve_engines(engines, api_key=None, port=0, **limits):
    """Yields the address, on a free port of loopback."""
    config = ServerConfig(**limits, defaults=RequestDefaults(max_tokens=400))
    with in_background(make_service([{engine.name: engine for engine in engines}], config), api_key, port) as chosen:
        yield f"http://127.0.0.1:{chosen}"
