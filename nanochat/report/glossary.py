"""What a newcomer needs to be told before a report or a model card makes sense."""

from nanochat.objectives import OBJECTIVES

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
    "Seed": "Decides a run's random numbers. Runs that differ only in their seed show how large a gap chance makes.",
}


def is_autoregressive(objective: str) -> bool:
    return OBJECTIVES[objective].causal and not OBJECTIVES[objective].loss_is_bound


def method_name(objective: str) -> str:
    if is_autoregressive(objective):
        return "AR"
    return "block diffusion" if OBJECTIVES[objective].causal else "diffusion"


def explain(objective: str) -> str:
    """How such a model writes."""
    if is_autoregressive(objective):
        return "It is autoregressive (AR): it writes from left to right, one token a forward pass."
    if OBJECTIVES[objective].causal:
        return "It is a block diffusion model: it writes block after block, and can fill in several tokens a pass."
    return "It is a diffusion model: it starts from noise, such as masks, and can fill in several tokens a pass."
