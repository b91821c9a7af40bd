"""What a newcomer needs to be told before a report or a model card makes sense."""

from typing import NamedTuple

from nanochat.objectives import OBJECTIVES
from nanochat.report.looks import Look

BPB = (
    "Bits per byte (bpb) is how many bits a model needs, on average, to predict one byte of text that it was not "
    "trained on. Lower is better."
)
TERMS = {
    "bpb": f"{BPB} Left-to-right bpb scores each token given those before it, and is the one to compare models by. "
    "Validation bpb is a model's own loss, which for diffusion is only an upper bound (≤).",
    "Tasks, or CORE": "Questions with known answers. The accuracy is centred, so that 0 is guessing and 1 is perfect.",
    "Token": "A word or a piece of one. Models read and write in tokens.",
    "Forward pass": "One run of the network. AR needs one for each token that it writes, and diffusion can do with "
    "fewer. A diffusion pass may cost more, so fewer passes need not mean less time.",
    "FLOPs": "The arithmetic that training took. Two methods have had the same budget only if these are equal.",
    "Seed": "Decides a run's random numbers. Runs that are alike but for their seed show how large a gap chance makes.",
}
SWEEP_TERMS = {
    "Compute multiplier": "How many times another method's training FLOPs a method needs to reach the same bpb.",
    "Epoch": "One reading of all the training text.",
}


class Method(NamedTuple):
    name: str
    explanation: str  # of how such a model writes


AR = Method("autoregressive (AR)", "writes from left to right, one token in each run of its network (a forward pass)")
DIFFUSION = Method("diffusion", "starts from noise, such as masks, and can fill in several tokens in one forward pass")
BLOCK = Method("block diffusion", "writes block after block, and can fill in several of a block's tokens in one pass")


class Introduction(NamedTuple):
    """A line of the list that opens a report, and that is the key to its charts."""

    name: str  # of a model, or of a sweep's method
    look: Look
    method: Method
    detail: str = ""


def method_of(objective: str) -> Method:
    kind = OBJECTIVES[objective]
    if not kind.causal:
        return DIFFUSION
    return BLOCK if kind.loss_is_bound else AR


def is_autoregressive(objective: str) -> bool:
    return method_of(objective) == AR
