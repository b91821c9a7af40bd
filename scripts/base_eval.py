"""Evaluate one base model: CORE, bits per byte and samples.

python -m scripts.base_eval --model-tag=diffusion-d12 --max-per-task=100
python -m scripts.base_eval --hf-path=openai-community/gpt2
"""

import argparse
import re
from pathlib import Path

from nanochat.checkpoint import catalog
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.errors import UserError, command, suggest
from nanochat.common.files import base_dir, write_json
from nanochat.common.flags import Parser, comma_list
from nanochat.common.runtime import Runtime, start_runtime
from nanochat.evals import bpb, cost, evaluated_model, evaluation, samples, store, support
from nanochat.evals.bundle import open_bundle
from nanochat.evals.evaluated_model import EvaluatedModel
from nanochat.evals.evaluation import Evaluation
from nanochat.evals.paired import Z_95
from nanochat.evals.results import BaseResult, BpbResult
from nanochat.evals.settings import EvalSettings, add_flags
from nanochat.objectives import OBJECTIVES
from nanochat.report.comparison import core_csv

PARTS = ("core", "bpb", "sample")


def build_parser() -> Parser:
    parser = Parser("base_eval", __doc__)
    add = parser.add_argument
    add("--eval", type=comma_list, help=f"what to evaluate; by default {','.join(PARTS)}, as far as the model can")
    add("-g", "--model-tag", help="by default the deepest model")
    add("-s", "--step", type=int, help="by default the last")
    add("--objective", choices=tuple(OBJECTIVES), help="choose among the models of this objective")
    add("--hf-path", metavar="MODEL", help="score this Hugging Face causal model instead (tasks only)")
    add_flags(parser)
    return parser


def requested_parts(args: argparse.Namespace) -> set[str]:
    parts = PARTS if args.eval is None else args.eval
    for part in parts:
        if part not in PARTS:
            raise UserError(f"--eval has the unknown part {part!r}. {suggest(part, PARTS)}")
    if args.hf_path and (args.model_tag or args.step is not None or "core" not in parts):
        raise UserError("--hf-path scores that model on the tasks alone. Drop --model-tag, --step and --eval.")
    return set(parts)


def supported_parts(checkpoint: Checkpoint, parts: set[str], args: argparse.Namespace, runtime: Runtime) -> set[str]:
    """Every objective has a bpb. The tasks need scoring, and the samples need decoding."""
    parts_named = args.eval is not None
    tasks_named = parts_named or bool(args.tasks)
    supported = set(parts)
    if "core" in parts and not support.can_run(checkpoint, "scoring", "the tasks", tasks_named, runtime):
        supported.remove("core")
    if "sample" in parts and not support.can_run(checkpoint, "decoding", "the samples", parts_named, runtime):
        supported.remove("sample")
    return supported


def print_bpb(result: BpbResult) -> None:
    print(f"train bpb: {bpb.show(result['train'], result['is_bound'])}")
    print(f"val bpb: {bpb.show(result['val'], result['is_bound'])}")
    print_estimate("left-to-right val bpb", result["chain"], result["chain_standard_error"])
    print_estimate("the same, 4 tokens a pass", result["chain_4"], result["chain_4_standard_error"])
    if "parallel" in result:
        print(f"exact val bpb at one pass a block, by the draft head: {result['parallel']:.4f}")
        print(f"the same, without the masks' states: {result['parallel_without_masks']:.4f}")


def print_estimate(label: str, value: float | None, standard_error: float | None) -> None:
    if value is not None and standard_error is not None:
        print(f"{label}: {value:.4f} ± {Z_95 * standard_error:.4f} (95% interval)")


def print_causal_fractions(result: BaseResult) -> None:
    """Only a block model's denoiser has any."""
    fractions = []
    if "bpb" in result and result["bpb"]["causal_share"]:
        fractions.append(f"{result['bpb']['causal_share']:.0%} for bpb")
    if "core" in result and result["core"]["causal_share"]:
        fractions.append(f"{result['core']['causal_share']:.0%} for core")
    if fractions:
        print(f"Share of the scored tokens that the clean stream predicted: {', '.join(fractions)}")


def write_core(name: str, result: BaseResult, settings: EvalSettings) -> None:
    """Print the tasks' scores, and write them to a CSV that is named as nanochat's is."""
    words = ["base_model", re.sub(r"[^\w.-]+", "-", name)]
    if "step" in result:
        words.append(f"{result['step']:06d}")
    words += settings.file_name_words()
    path = base_dir() / "base_eval" / f"{'_'.join(words)}.csv"
    core = result["core"]
    text = core_csv(core)
    n_items = sum(task["n"] for task in core["tasks"].values())
    print(f"\n{text}\n{n_items} items, scoring: {core['method']}.")
    if store.try_to_write(path, text):
        print(f"Written to {path}")


def print_result(evaluated: EvaluatedModel, result: BaseResult, settings: EvalSettings) -> None:
    print(f"\n{evaluated.name}")
    if "bpb" in result:
        print_bpb(result["bpb"])
    print_causal_fractions(result)
    if "core" in result:
        write_core(evaluated.name, result, settings)


@command
def main(argv: list[str] | None) -> None:
    """A block model is evaluated twice: as a denoiser, and as its causal stream."""
    args = build_parser().parse(argv)
    settings = EvalSettings.from_flags(args)
    parts = requested_parts(args)
    with start_runtime(args.device_type) as runtime:
        if args.hf_path:
            checkpoint = None
            streams = [evaluated_model.from_hugging_face(args.hf_path, runtime)]
        else:
            checkpoint = catalog.find(args.model_tag, args.step, args.objective)
            parts = supported_parts(checkpoint, parts, args, runtime)
            streams = evaluated_model.from_checkpoint(checkpoint, runtime)
        bundle = open_bundle(settings.eval_bundle, settings.tasks) if "core" in parts else None
        evaluations = [Evaluation(stream, settings, bundle, "bpb" in parts, runtime) for stream in streams]
        if "core" in parts or "bpb" in parts:
            for each in evaluations:
                runtime.print(cost.estimate(each))
        results = [each.run() for each in evaluations]
    if runtime.rank > 0:
        return

    for stream, result in zip(streams, results, strict=True):
        print_result(stream, result, settings)
        if "sample" in parts and stream.model and stream.tokenizer:
            result["samples"] = samples.complete(stream.model, stream.tokenizer, prompts=None)
            result["samples"] += samples.unprompted(stream.model, stream.tokenizer)
            print("\nSamples:")
            for text in result["samples"]:
                print(f"  {text!r}")
    combined = evaluation.combine(results)
    if checkpoint:
        evaluation.record(checkpoint, combined)
    if args.json:
        write_json(Path(args.json), combined)


if __name__ == "__main__":
    main()
