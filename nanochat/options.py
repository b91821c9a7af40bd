"""The flags that choose a model and say how it decodes, for every command that generates text."""

import argparse
from typing import Any

from nanochat.checkpoint import catalog, checkpoint
from nanochat.common.flags import natural, positive
from nanochat.common.runtime import DEVICE_TYPES, Runtime
from nanochat.engine import Engine
from nanochat.inference.sampling import MODES, ORDERS, THRESHOLD
from nanochat.objectives import OBJECTIVES

TOP_K = 50
REFINE = 0.1  # when refinement is asked for with no value
MODE_HELP = {
    "auto": "the causal mode's text, by whichever of causal and speculative is faster",
    "causal": "one token a pass, as an AR model writes",
    "diffusion": "denoises a block at a time",
    "speculative": "drafts tokens and checks them, which gives the causal mode's text",
    "parallel": "a whole block a pass, unchecked: the fastest, at some cost in quality",
}
SAMPLING_FLAGS = ("temperature", "top_k", "seed", "mode", "order", "block", "steps", "refine", "threshold")


def add_model_flags(parser: argparse.ArgumentParser, source: str, temperature: float, many: bool = False) -> None:
    """Which model, on which device, and nanochat's two sampling flags. With `many`, --model-tag gives a list."""
    add = parser.add_argument
    add("-i", "--source", choices=tuple(checkpoint.SOURCES), default=source, help="the stage to load from")
    if many:
        tag_help = "[SOURCE/]TAG[@STEP], a folder or a hub repository, repeatable; by default one of each objective"
        add("-g", "--model-tag", action="append", help=tag_help)
    else:
        tag_help = "TAG, TAG@STEP, TAG@best, a folder or a hub repository; by default the deepest model"
        add("-g", "--model-tag", help=tag_help)
    add("-s", "--step", type=int, help="by default the last")
    add("--objective", choices=tuple(OBJECTIVES), help="choose among the models of this objective")
    add("--device-type", choices=DEVICE_TYPES, default="", help="by default the first present of cuda, mps and cpu")
    add("-t", "--temperature", type=float, default=temperature, help="0 always takes the likeliest token")
    add("-k", "--top-k", type=natural, default=TOP_K, help="draw from this many likeliest tokens; 0 is all")


def add_decoding_flags(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    parser.add_argument("-m", "--max-tokens", type=positive, default=max_tokens, help="the most tokens to write")
    parser.add_argument("--min-tokens", type=natural, help="the fewest tokens to write; by default 0, or 1 in a gap")
    add_order_flags(parser)


def add_order_flags(parser: argparse.ArgumentParser) -> None:
    """The seed, and the controls that only some objectives have. One that is not given is None: the model's default."""
    add = parser.add_argument
    add("--seed", type=int, default=42, help="of the random draws")
    modes = "; ".join(f"{mode}: {MODE_HELP[mode]}" for mode in MODES)
    add("--mode", choices=MODES, help=f"for a block model. {modes}. auto and parallel need a draft head")
    add("--order", choices=ORDERS, help="diffusion: which masks a step reveals")
    add("--block", type=positive, help="diffusion: masks worked on at once")
    add("--steps", type=positive, help="diffusion: the most steps for each block")
    refine_help = "diffusion: mask tokens again, to mend them"
    add("--refine", type=float, nargs="?", const=REFINE, metavar="ETA", help=refine_help)
    threshold_help = f"diffusion: reveal every mask that is this sure; by default {THRESHOLD}"
    add("--threshold", type=float, metavar="P", help=threshold_help)


def load(args: argparse.Namespace, runtime: Runtime) -> Engine:
    """The model that the flags name, for a command that decodes."""
    saved = catalog.find(args.model_tag, args.step, args.objective, args.source)
    engine = Engine.load(saved, runtime)
    engine.require_decoding()
    return engine


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `Engine.sampling`."""
    return {name: getattr(args, name) for name in SAMPLING_FLAGS}
