"""Compare models: bpb, each task and the paired difference from the first, as a table and as an HTML report.

python -m scripts.compare d12 diffusion-d12 --hf-path=openai-community/gpt2
python -m scripts.compare sft/d12 sft/diffusion-d12 --only=chat
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

from nanochat.checkpoint import catalog, lineage
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common import invocation, provenance
from nanochat.common.errors import UserError, command
from nanochat.common.files import base_dir, write_json
from nanochat.common.flags import Parser
from nanochat.common.invocation import Invocation
from nanochat.common.runtime import Runtime, start_runtime
from nanochat.engine import Engine
from nanochat.evals import chat, chat_evaluation, cost, evaluated_model, evaluation, samples, sandbox, store, support
from nanochat.evals.bundle import open_bundle
from nanochat.evals.chat import ChatTask
from nanochat.evals.chat_evaluation import ChatSettings
from nanochat.evals.evaluation import Evaluation
from nanochat.evals.results import BaseResult, ChatResult
from nanochat.evals.settings import EvalSettings, add_flags
from nanochat.report import chat_table, comparison, html_report, overfitting, portable, seeds
from nanochat.report.table import Table
from tasks import graded

LONGEST_FILE_STEM = 200  # characters


class BaseResults(NamedTuple):
    by_column: dict[str, BaseResult]  # a block model has two columns
    by_model: dict[str, BaseResult]  # by the name that the user gave


def build_parser() -> Parser:
    parser = Parser("compare", __doc__)
    add = parser.add_argument
    add("tags", nargs="*", metavar="TAG", help="models at their last step: TAG, sft/TAG, rl/TAG or an export")
    add("--hf-path", nargs="+", default=[], metavar="MODEL", help="Hugging Face causal models to add")
    add(
        "--only",
        choices=("tasks", "bpb", "base", "chat"),
        help="leave out the others, and need none of their data; base is tasks and bpb",
    )
    add("--chat-tasks", metavar="A|B", help=f"for the chat models among them; by default {'|'.join(chat.CHATCORE)}")
    add("--allow-unsafe-code", action="store_true", help=sandbox.UNSAFE_HELP)
    add_flags(parser)
    return parser


def find_checkpoints(args: argparse.Namespace) -> dict[str, Checkpoint]:
    """By the names that the user gave."""
    names = args.tags + args.hf_path
    if not names or len(set(names)) < len(names):
        raise UserError("Name each model once, as in `compare d12 diffusion-d12`.")
    checkpoints = {tag: catalog.find(tag) for tag in args.tags}
    if len({checkpoint.name for checkpoint in checkpoints.values()}) < len(checkpoints):
        raise UserError("Two of these models go by one name. Name each once, or rename an export's folder.")
    has_base_model = args.hf_path or any(checkpoint.source == "base" for checkpoint in checkpoints.values())
    if args.only == "chat" and has_base_model:
        raise UserError("--only=chat is for chat models. Name them as sft/TAG or rl/TAG.")
    return checkpoints


def models_for_tasks(checkpoints: dict[str, Checkpoint], args: argparse.Namespace, runtime: Runtime) -> list[str]:
    """The names of those that are to be scored on the bundle's tasks."""
    if args.only not in (None, "tasks", "base"):
        return []
    was_named = args.only == "tasks" or bool(args.tasks)
    names = []
    for name, checkpoint in checkpoints.items():
        if support.can_run(checkpoint, "scoring", "the tasks", was_named, runtime):
            names.append(name)
    return names + args.hf_path


def load_chat_tasks(
    checkpoints: dict[str, Checkpoint], args: argparse.Namespace, runtime: Runtime
) -> dict[str, list[ChatTask]]:
    """For each chat model that has any to do."""
    if args.only not in (None, "chat"):
        return {}
    names_by_model = {
        name: chat_evaluation.choose_tasks(checkpoint, args.chat_tasks, None, runtime, args.allow_unsafe_code)
        for name, checkpoint in checkpoints.items()
        if checkpoint.source != "base"
    }
    limit = None if args.max_per_task == -1 else args.max_per_task
    tasks_by_model = {}
    for name, task_names in names_by_model.items():
        if task_names or args.only == "chat":
            tasks_by_model[name] = [graded.standard(task_name, limit) for task_name in task_names]
            chat_evaluation.check_tasks(checkpoints[name], tasks_by_model[name])
    return tasks_by_model


def evaluate_base(
    checkpoints: dict[str, Checkpoint], task_models: list[str], args: argparse.Namespace, runtime: Runtime
) -> BaseResults:
    """Every model's bpb, and the task scores of `task_models`, after an estimate of their cost."""
    settings = EvalSettings.from_flags(args)
    bundle = open_bundle(settings.eval_bundle, settings.tasks) if task_models else None
    with_bpb = args.only != "tasks"
    streams = {name: evaluated_model.from_checkpoint(checkpoint, runtime) for name, checkpoint in checkpoints.items()}
    streams |= {path: [evaluated_model.from_hugging_face(path, runtime)] for path in args.hf_path}
    evaluations = []
    for name in streams:
        model_bundle = bundle if name in task_models else None
        evaluations += [Evaluation(stream, settings, model_bundle, with_bpb, runtime) for stream in streams[name]]

    runtime.print("Estimated cost:")
    for each in evaluations:
        runtime.print(f"  {cost.estimate(each)}")
    by_column = {each.evaluated.name: each.run() for each in evaluations}
    comparison.add_bpb_differences(by_column, {each.evaluated.name: each.position_bits() for each in evaluations})
    if bundle:
        comparison.add_differences(bundle, by_column, [each.correct() for each in evaluations])

    by_model = {name: evaluation.combine([by_column[stream.name] for stream in streams[name]]) for name in streams}
    if runtime.rank == 0:
        for name, checkpoint in checkpoints.items():
            evaluation.record(checkpoint, by_model[name])
    return BaseResults(by_column, by_model)


def output_stem(args: argparse.Namespace) -> str:
    """The path of the files that are written, without an ending."""
    words = ["compare"]
    for name in args.tags + args.hf_path:  # these files get passed on
        words.append(portable.last_name(name) if portable.is_absolute(name) else name)
    if args.only:
        words.append(args.only)
    words += EvalSettings.from_flags(args).file_name_words()
    name = re.sub(r"[^\w.-]+", "-", "_".join(words))
    return str(base_dir() / "base_eval" / name[-LONGEST_FILE_STEM:])


def write_table(table: Table, stem: str) -> None:
    print(f"\n{table.text()}")
    wrote_csv = store.try_to_write(Path(f"{stem}.csv"), table.csv())
    wrote_markdown = store.try_to_write(Path(f"{stem}.md"), table.markdown())
    if wrote_csv and wrote_markdown:
        print(f"\nWritten to {stem}.csv and .md")


def write_results(path: Path, names: list[str], base: BaseResults, chats: dict[str, ChatResult]) -> None:
    results: dict[str, dict[str, object]] = {}
    for name in names:
        results[name] = dict(base.by_model.get(name, {}))
        if name in chats:
            results[name]["chat"] = chats[name]
    write_json(path, results)


def write_report(path: Path, models: list[Checkpoint], base: BaseResults, asked: Invocation, runtime: Runtime) -> None:
    family = lineage.with_descendants(models)
    texts = {}
    for checkpoint in family:
        if support.can_run(checkpoint, "decoding", "the samples", was_named=False, runtime=runtime):
            texts[checkpoint.name] = samples.greedy(Engine.load(checkpoint, runtime))
    contents = html_report.Contents(models, family, base.by_column, texts, provenance.describe(runtime), asked)
    if store.try_to_write(path, html_report.html(contents)):
        print(f"The report is {path}")


@command
def main(argv: list[str] | None) -> None:
    """Whatever may be refused or must be downloaded comes first, so that it cannot fail after hours of work."""
    args = build_parser().parse(argv)
    args.tags = overfitting.with_best_steps(args.tags)
    checkpoints = find_checkpoints(args)
    with start_runtime(args.device_type) as runtime:
        task_models = models_for_tasks(checkpoints, args, runtime)
        chat_tasks = load_chat_tasks(checkpoints, args, runtime)
        base = BaseResults({}, {})
        if args.only != "chat":
            base = evaluate_base(checkpoints, task_models, args, runtime)
        chats = {
            name: chat_evaluation.evaluate(checkpoints[name], tasks, ChatSettings(), runtime)
            for name, tasks in chat_tasks.items()
        }
    if runtime.rank > 0:
        return

    stem = output_stem(args)
    if base.by_column:
        write_table(comparison.make_table(base.by_column), stem)
    seeds_table = seeds.make_table(base.by_column, seeds.origins(checkpoints.values()))
    if seeds_table:
        write_table(seeds_table, f"{stem}_seeds")
    if chats:
        write_table(chat_table.make_table(list(chats.items())), f"{stem}_chat")
    if args.json:
        write_results(Path(args.json), args.tags + args.hf_path, base, chats)
    asked = invocation.of_this_process(build_parser(), vars(args))
    write_report(Path(f"{stem}.html"), list(checkpoints.values()), base, asked, runtime)


if __name__ == "__main__":
    main()
