"""The stage of `sweep` that scores its models. It takes compare's flags, and must be given --json.

Unlike compare, it holds one model at a time, goes on past one that fails, and makes no table.
"""

import sys
from pathlib import Path

from nanochat.checkpoint import catalog
from nanochat.common.errors import UserError, command
from nanochat.common.files import write_json
from nanochat.common.runtime import Runtime, start_runtime
from nanochat.evals import evaluated_model, evaluation, support
from nanochat.evals.bundle import Bundle, open_bundle
from nanochat.evals.evaluation import Evaluation
from nanochat.evals.settings import EvalSettings
from nanochat.pipeline.sweep import ModelScores
from scripts import compare


def score(name: str, settings: EvalSettings, bundle: Bundle | None, runtime: Runtime) -> ModelScores:
    checkpoint = catalog.find(name, quiet=True)
    if bundle and not support.can_run(checkpoint, "scoring", "the tasks", was_named=False, runtime=runtime):
        bundle = None
    streams = evaluated_model.from_checkpoint(checkpoint, runtime)
    evaluations = [Evaluation(stream, settings, bundle, with_bpb=True, runtime=runtime) for stream in streams]
    result = evaluation.combine([each.run() for each in evaluations])
    if runtime.rank == 0:
        evaluation.record(checkpoint, result)
    return ModelScores(result=result, positions=evaluations[0].position_bits())


@command
def main(argv: list[str] | None) -> None:
    args = compare.build_parser().parse(argv)
    settings = EvalSettings.from_flags(args)
    bundle = None if args.only == "bpb" else open_bundle(settings.eval_bundle, settings.tasks)
    scores = {}
    with start_runtime(args.device_type) as runtime:
        for name in args.tags:
            try:
                scores[name] = score(name, settings, bundle, runtime)
            except UserError as error:
                print(f"FAILED to score {name}: {error}", file=sys.stderr)
                continue
            if runtime.rank == 0:
                write_json(Path(args.json), scores)


if __name__ == "__main__":
    main()
