"""Text from a base model, to read."""

from collections.abc import Iterator

from nanochat.data.tokenizer import Tokenizer
from nanochat.objectives.base import Objective, Sampling

PROMPTS = [
    "The capital of France is",
    "The chemical symbol of gold is",
    "If yesterday was Friday, then tomorrow will be",
    "The opposite of hot is",
    "The planets of the solar system are:",
    "My favorite color is",
    "If 5*x + 3 = 13, then x is",
]


def _sample(objective: Objective, tokenizer: Tokenizer, prompt: str, n_tokens: int, sampling: Sampling) -> str:
    stop = (tokenizer.bos, tokenizer.special["assistant_end"])
    return prompt + tokenizer.decode(objective.generate(tokenizer.encode_document(prompt), n_tokens, sampling, stop))


def complete(objective: Objective, tokenizer: Tokenizer, prompts: list[str] | None) -> Iterator[str]:
    for prompt in prompts or PROMPTS:
        yield _sample(objective, tokenizer, prompt, 16, Sampling(temperature=0))


def unprompted(objective: Objective, tokenizer: Tokenizer) -> Iterator[str]:
    n_tokens = min(128, objective.model.config.sequence_len - 1)
    for seed in range(42, 50):
        yield _sample(objective, tokenizer, "", n_tokens, Sampling(seed=seed))
