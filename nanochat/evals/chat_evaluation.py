"""The chat scores of one checkpoint, for chat_eval and compare. The caller hands in the tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.errors import UserError
from nanochat.common.files import json_digest
from nanochat.common.runtime import Runtime
from nanochat.engine import Engine
from nanochat.evals import chat, evaluated_model, sandbox, store, support
from nanochat.evals.chat import ChatTask, DecodingConfig
from nanochat.evals.results import ChatDecoding, ChatResult, ChatTaskResult, ProblemResult
from nanochat.evals.store import SavedResult
from nanochat.inference.scoring import Scoring
from nanochat.objectives.language_model import LanguageModel

DEFAULT_SAMPLING = {"temperature": 0.0, "top_k": 50, "seed": 42}


@dataclass(frozen=True)
class ChatSettings:
    """What the user asks for. With a model's own defaults, it becomes a DecodingConfig. compare changes none of it."""

    sampling_options: Mapping[str, object] = field(default_factory=DEFAULT_SAMPLING.copy)  # for `Engine.sampling`
    max_tokens: int = DecodingConfig.max_tokens
    n_samples: int = DecodingConfig.n_samples
    batch_size: int = DecodingConfig.batch_size
    calculator: bool = DecodingConfig.calculator

    def for_model(self, engine: Engine) -> DecodingConfig:
        sampling = engine.sampling(**self.sampling_options)
        if sampling.mode == "auto":  # it writes the same tokens, in a number of passes that depends on the batch
            sampling = replace(sampling, mode="speculative")
        return DecodingConfig(sampling, self.max_tokens, self.n_samples, self.batch_size, self.calculator)


def without_unsafe(names: Sequence[str], allow_unsafe_code: bool, runtime: Runtime) -> list[str]:
    """The names, less HumanEval if this system cannot confine its programs and the user has not allowed that."""
    if "HumanEval" not in names or allow_unsafe_code:
        return list(names)
    if all(runtime.gather(sandbox.confinement_method())):  # the ranks may be on several machines, and must agree
        return list(names)
    cause = "this system cannot keep its programs from your files and the network"
    cure = "On a machine where they can do no harm, give --allow-unsafe-code."
    others = [name for name in names if name != "HumanEval"]
    if not others:
        raise UserError(f"HumanEval is not run, because {cause}. {cure}")
    runtime.print(f"Skipping HumanEval, and so ChatCORE, because {cause}. {cure}")
    return others


def choose_tasks(
    checkpoint: Checkpoint,
    named: str | None,
    own_files: list[str] | None,
    runtime: Runtime,
    allow_unsafe_code: bool = False,
) -> list[str]:
    """The standard tasks to put to this model: those that `named` lists as A|B, or by default all that it can do.

    Multiple choice needs scoring, and the other tasks and the user's own files need decoding.
    """
    if checkpoint.source == "base":
        raise UserError(
            f"{checkpoint.tag} is a base model, which knows no turns. Use -i sft, or score it with base_eval."
        )
    if own_files:
        support.require(checkpoint, "decoding", "the questions of --data")
    names = []
    for name in chat.task_names(named, own_files):
        part = "scoring" if name in chat.CHOICE_TASKS else "decoding"
        if support.can_run(checkpoint, part, name, was_named=bool(named), runtime=runtime):
            names.append(name)
    return without_unsafe(names, allow_unsafe_code, runtime)


def check_tasks(checkpoint: Checkpoint, tasks: list[ChatTask]) -> None:
    names = [task.name for task in tasks]
    if not names:
        raise UserError(f"{checkpoint.name} can do none of the chat tasks. Use a model of another objective.")
    if len(set(names)) < len(names):
        raise UserError(f"Two tasks have one name: {', '.join(names)}. Drop one, or rename a file.")


def evaluate(checkpoint: Checkpoint, tasks: list[ChatTask], settings: ChatSettings, runtime: Runtime) -> ChatResult:
    """Run the tasks that are not saved already, and record the result for the model's card and report."""
    check_tasks(checkpoint, tasks)
    engine = Engine.load(checkpoint, runtime)
    config = settings.for_model(engine)
    identity = evaluated_model.identity(checkpoint)
    task_results = {task.name: _run_task(engine, identity, task, config, runtime) for task in tasks}
    result = ChatResult(
        objective=checkpoint.objective,
        recipe=evaluated_model.title(checkpoint),
        decoding=_describe_decoding(engine.model, config),
        choices=_describe_choices(engine.model),
        tasks=task_results,
        chatcore=chat.chatcore(task_results),
    )
    if runtime.rank == 0:
        problems = [(name, task["problems_sha256"]) for name, task in task_results.items()]
        store.record(identity, "chat", [result["decoding"], problems], result)
    return result


def _run_task(
    engine: Engine, identity: str, task: ChatTask, config: DecodingConfig, runtime: Runtime
) -> ChatTaskResult:
    """From the saved replies, if there are any. Prints the accuracy."""
    problems_digest = json_digest(task.problems)
    key = {
        "model": identity,
        "tokenizer": engine.tokenizer.digest,
        "problems": problems_digest,
        "decoding": _describe_decoding(engine.model, config),
        "top_p": config.sampling.top_p,  # which has no flag, and so is not among those
    }
    saved: SavedResult[list[ProblemResult]] = SavedResult(key, runtime)
    results = saved.value or saved.save(chat.take(engine, task, config, runtime))
    score = chat.summarize(task, results, engine.context)
    runtime.print(f"{engine.name}: {task.name}, accuracy {score['accuracy']:.4f} of {score['n']}")
    return ChatTaskResult(**score, problems_sha256=problems_digest, items_file=str(saved.path))


def _describe_decoding(model: LanguageModel, config: DecodingConfig) -> ChatDecoding:
    """Only the options that this model heeds, so that no other can make its saved results look out of date."""
    controls = model.objective.controls
    if "mode" in controls and config.sampling.mode != "diffusion":
        controls = ("mode",)  # the rest are the denoiser's
    if config.sampling.order != "threshold":
        controls = tuple(name for name in controls if name != "threshold")
    heeded = ("temperature", "top_k", "seed", *controls)
    options = {name: value for name, value in vars(config.sampling).items() if name in heeded}
    options |= {"max_tokens": config.max_tokens, "samples": config.n_samples, "calculator": config.calculator}
    return cast(ChatDecoding, options)


def _describe_choices(model: LanguageModel) -> str:
    if model.causal_stream:
        return "causal stream"
    if not model.objective.supports("scoring"):
        return "n/a"
    return model.objective.describe_scoring(Scoring("chain"))
