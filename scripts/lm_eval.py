"""lm-evaluation-harness's own command, with the model type `nanochat` added.

python -m scripts.lm_eval --model nanochat --model_args pretrained=diffusion-d12 --tasks arc_easy
"""

import argparse
import importlib.util
import sys

from nanochat.common.errors import UserError, command


def settle_flags(args: argparse.Namespace) -> None:
    """What only the flags can tell. The model sees them merged with the task's settings and the harness's defaults."""
    gen_kwargs = args.gen_kwargs or {}
    for name in gen_kwargs:
        if name in (args.model_args or {}):
            raise UserError(f"{name} is in both --model_args and --gen_kwargs. Drop one of them.")
    if gen_kwargs.get("temperature") is not None:  # the task's own do_sample must not cancel it
        gen_kwargs.setdefault("do_sample", gen_kwargs["temperature"] != 0)
    if not args.config and "batch_size" not in args:
        args.batch_size = "auto"  # the harness's default is 1


@command
def main(argv: list[str] | None) -> None:
    if not importlib.util.find_spec("lm_eval"):
        raise UserError("This needs lm-evaluation-harness. Install it with `bash install.sh lm-eval`.")
    from lm_eval.__main__ import HarnessCLI, setup_logging

    import nanochat.evals.harness  # noqa: F401  (importing it registers the model type)

    # The harness reads its flags from sys.argv.
    original_argv = sys.argv
    flags = original_argv[1:] if argv is None else argv
    sys.argv = ["nanochat lm_eval", *flags]
    try:
        setup_logging()
        harness = HarnessCLI()
        args = harness.parse_args()
        if args.command == "run" and args.model == "nanochat":
            settle_flags(args)
        harness.execute(args)
    finally:
        sys.argv = original_argv


if __name__ == "__main__":
    main()
