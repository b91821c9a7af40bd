"""Serve the chat page and the HTTP API.

python -m scripts.chat_web
python -m scripts.chat_web -g diffusion-d12 -g base/diffusion-d12
NANOCHAT_API_KEY=... python -m scripts.chat_web --host 0.0.0.0
"""

import argparse
import os

from nanochat import options
from nanochat.checkpoint import catalog, checkpoint
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.errors import command
from nanochat.common.flags import Parser, natural, positive
from nanochat.objectives import OBJECTIVES
from nanochat.serve.config import RequestDefaults, ServerConfig

DEFAULT_SOURCE = "sft"


def build_parser() -> Parser:
    parser = Parser("chat_web", __doc__, config_flag=False)
    config = ServerConfig()
    options.add_model_flags(parser, DEFAULT_SOURCE, config.defaults.temperature, many=True)
    add = parser.add_argument
    max_tokens_help = "the most tokens a reply, unless a request says"
    add("-m", "--max-tokens", type=positive, default=config.defaults.max_tokens, help=max_tokens_help)
    workers_help = "workers, each with its own copy of the models"
    add("-n", "--num-gpus", type=positive, default=config.num_gpus, help=workers_help)
    add("-p", "--port", type=natural, default=config.port, help="0 is any free one")
    add("--host", default=config.host, help="any address but loopback needs an API key")
    add("--api-key", help="what clients must send; NANOCHAT_API_KEY keeps it out of the list of processes")
    add("--batch-size", type=positive, default=config.batch_size, help="the most texts that a worker writes at once")
    memory_help = "what a worker's batches may take; by default 4, or on CUDA 3/4 of what the weights leave free"
    add("--batch-memory", type=float, metavar="GIB", help=memory_help)
    add("--queue-size", type=natural, default=config.queue_size, help="texts that may wait for a place in a batch")
    return parser


def choose_models(args: argparse.Namespace) -> list[Checkpoint]:
    """Those that are named, or else the deepest of each objective."""
    if args.model_tag:
        return [catalog.find(name, args.step, args.objective, args.source) for name in args.model_tag]
    objectives = [] if args.objective else trained_objectives(args.source)
    if not objectives:  # then `find` either has one model to offer, or says what is missing
        return [catalog.find(None, args.step, args.objective, args.source)]
    return [catalog.find(None, args.step, name, args.source) for name in objectives]


def trained_objectives(source: str) -> list[str]:
    """Those that have a model and can decode. The first is the page's default, so those that can infill lead."""
    trained = set()
    for folder in checkpoint.root_dir(source).glob("*"):
        saved = checkpoint.newest(folder)
        if saved:
            trained.add(saved.objective)
    names = [name for name, kind in OBJECTIVES.items() if name in trained and kind.supports("decoding")]
    return sorted(names, key=lambda name: "infill" not in OBJECTIVES[name].controls)


def key_from_environment() -> str | None:
    return os.environ.get("NANOCHAT_API_KEY") or None


def serve(models: list[Checkpoint], config: ServerConfig) -> None:
    from nanochat.serve import server  # here, so that the speedrun and --help do not wait for FastAPI

    server.run(models, config)


def serve_models(names: list[str]) -> None:
    """What `chat_web -g NAME -g NAME ...` does, for a caller in Python. It serves until it is interrupted."""
    models = [catalog.find(name, source=DEFAULT_SOURCE) for name in names]
    serve(models, ServerConfig(api_key=key_from_environment()))


@command
def main(argv: list[str] | None) -> None:
    args = build_parser().parse(argv)
    config = ServerConfig(
        host=args.host,
        port=args.port,
        api_key=args.api_key or key_from_environment(),
        device_type=args.device_type,
        num_gpus=args.num_gpus,
        batch_size=args.batch_size,
        batch_memory=args.batch_memory,
        queue_size=args.queue_size,
        defaults=RequestDefaults(args.temperature, args.top_k, args.max_tokens),
    )
    serve(choose_models(args), config)


if __name__ == "__main__":
    main()
