"""Check that the fast training path gives the plain one's loss and gradient. It takes base_train's flags.

python -m scripts.check_kernels --config=node --objective=diffusion --fp8

It needs no data. `speedrun --rehearse` runs it for each model.
"""

import sys
from dataclasses import asdict
from pathlib import Path

from nanochat.checkpoint import catalog
from nanochat.common import runtime
from nanochat.common.errors import UserError, command
from nanochat.common.files import write_json
from nanochat.common.flags import Parser
from nanochat.pipeline.kernels import compare_kernels
from nanochat.train.plan import make_plan
from scripts import base_train, tok_train


def build_parser() -> Parser:
    parser = Parser("check_kernels", __doc__, config_flag=False)
    parser.add_argument("--json", metavar="FILE", help="also write the figures here")
    return parser


@command
def main(argv: list[str] | None) -> None:
    args, train_flags = build_parser().parse_known_args(sys.argv[1:] if argv is None else argv)
    settings = base_train.parse(train_flags)
    if settings.init_from:
        vocab_size = catalog.find(settings.init_from, quiet=True, weights=False).config.vocab_size
    else:
        vocab_size = tok_train.planned_vocab_size(base_train.build_parser().parse(train_flags))
    plan = make_plan(settings, vocab_size)
    with runtime.start_runtime(settings.device_type) as started:
        training = started.for_training()
        comparison = compare_kernels(plan.fitted_to(training), training, print)
    if args.json:
        write_json(Path(args.json), asdict(comparison))
    if not comparison.agrees:
        raise UserError(
            f"The fast kernels disagree with the plain ones: {comparison.describe()}. Please report this. To find the "
            "one at fault, turn them off in turn: fp8, FlashAttention 3 (NANOCHAT_FA3=0), and the compiler."
        )
    print(f"The fast kernels agree with the plain ones: {comparison.describe()}.")


if __name__ == "__main__":
    main()
