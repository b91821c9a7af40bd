"""Text from a base model, to read."""

from nanochat.data.tokenizer import Tokenizer
from nanochat.objectives.base import Objective
from nanochat.objectives.decoding import Job, Sampling

PROMPTS = [
    "The capital of France is",
    "The chemical symbol of gold is",
    "If yesterday was Friday, then tomorrow will be",
    "The opposite of hot is",
    "The planets of the solar system are:",
    "My favorite color is",
    "If 5*x + 3 = 13, then x is",
]


def _sample(
    objective: Objective, tokenizer: Tokenizer, prompts: list[str], n_tokens: int, temperature: float
) -> list[str]:
    stop = (tokenizer.bos, tokenizer.special["assistant_end"])
    jobs = [
        Job(tokenizer.encode_document(prompt), n_tokens, Sampling(temperature, seed=42 + i, block=n_tokens), stop)
        for i, prompt in enumerate(prompts)
    ]
    return [prompts[update.row] + tokenizer.decode(update.tokens) for update in objective.generate(jobs)]


def complete(objective: Objective, tokenizer: Tokenizer, prompts: list[str] | None) -> list[str]:
    return _sample(objective, tokenizer, prompts or PROMPTS, 16, temperature=0)


def unprompted(objective: Objective, tokenizer: Tokenizer) -> list[str]:
    return _sample(objective, tokenizer, [""] * 8, min(128, objective.model.config.sequence_len - 1), temperature=1)
