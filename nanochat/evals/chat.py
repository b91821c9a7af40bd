"""Chat tasks: a model picks a letter, or writes a reply that is then checked. ChatCORE is the mean over five."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from nanochat.calculator import answer_call
from nanochat.common import timings
from nanochat.common.errors import UserError, suggest
from nanochat.common.runtime import Runtime
from nanochat.data.conversation import Message, reply_prompt
from nanochat.engine import Engine
from nanochat.evals.results import ChatTaskScore, ProblemResult
from nanochat.inference.sampling import SamplingParams, noise_key
from nanochat.inference.scoring import Scoring, Span
from nanochat.inference.sequence import GenerationRequest, Update

T = TypeVar("T")
CHOICE_TASKS = ("ARC-Easy", "ARC-Challenge", "MMLU")
CHATCORE = (*CHOICE_TASKS, "GSM8K", "HumanEval")


class Problem(NamedTuple):
    messages: list[Message]  # up to the question
    key: str  # what decides whether a reply is right
    letters: Sequence[str] = ()  # to choose among, if no reply is to be written


@dataclass(frozen=True)
class ChatTask:
    name: str
    problems: list[Problem]
    check: Callable[[str, str], bool]  # whether, given a problem's key, a reply is right
    baseline: float = 0.0  # the accuracy of guessing

    @property
    def is_multiple_choice(self) -> bool:
        return bool(self.problems[0].letters)


@dataclass(frozen=True)
class DecodingConfig:
    sampling: SamplingParams
    max_tokens: int = 512
    n_samples: int = 1  # replies a problem; any that is right counts
    batch_size: int = 8
    calculator: bool = True
    drops_all_commas: bool = False  # as the calculator did in RL runs of reader version 1


class Answers(NamedTuple):
    """A model's replies to one problem."""

    prompt: list[int]
    samples: list[Update]
    right: list[bool]  # for each sample


def task_names(text: str | None, own_files: list[str] | None) -> list[str]:
    """The standard tasks that `A|B` names. With no names that is all of them, unless the user brings questions."""
    if not text:
        return [] if own_files else list(CHATCORE)
    names = text.split("|")
    for name in names:
        if name not in CHATCORE:
            raise UserError(f"There is no chat task {name}. {suggest(name, CHATCORE)}")
    return names


def chunks(items: list[T], size: int) -> Iterator[list[T]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]


def answer(engine: Engine, task: ChatTask, numbers: list[int], config: DecodingConfig) -> list[Answers]:
    """Sample and check replies to the problems with these numbers, which wrap round at the end of the task.

    A sample's noise depends only on the seed, its problem's number and its own, so batches and ranks do not matter.
    """
    problems = [task.problems[number % len(task.problems)] for number in numbers]
    prompts = [reply_prompt(engine.tokenizer, problem.messages) for problem in problems]
    requests = []
    for number, prompt in zip(numbers, prompts, strict=True):
        for sample in range(config.n_samples):
            sampling = replace(config.sampling, seed=noise_key(config.sampling.seed, number, sample))
            requests.append(_reply_request(engine, prompt, sampling, config))

    updates = []
    for batch in chunks(requests, config.batch_size):
        updates += engine.model.generate(batch)

    answers = []
    for problem, prompt, samples in zip(problems, prompts, chunks(updates, config.n_samples), strict=True):
        right = [task.check(problem.key, engine.text(sample.tokens)) for sample in samples]
        answers.append(Answers(prompt, samples, right))
    return answers


def _reply_request(
    engine: Engine, prompt: list[int], sampling: SamplingParams, config: DecodingConfig
) -> GenerationRequest:
    request = engine.reply_request(prompt, config.max_tokens, sampling, config.calculator)
    if request.tool and config.calculator and config.drops_all_commas:
        call = partial(answer_call, engine.tokenizer, drops_all_commas=True)
        return replace(request, tool=request.tool._replace(call=call))
    return request


def _write_replies(engine: Engine, task: ChatTask, numbers: list[int], config: DecodingConfig) -> list[ProblemResult]:
    return [
        ProblemResult(
            correct=any(answers.right),
            tokens=len(answers.prompt),
            passes=sum(sample.passes for sample in answers.samples),
            written=sum(len(sample.tokens) for sample in answers.samples),
            reply=engine.text(answers.samples[0].tokens),
        )
        for answers in answer(engine, task, numbers, config)
    ]


def _choose_letters(engine: Engine, task: ChatTask, numbers: list[int]) -> list[ProblemResult]:
    """A model's choice is the letter that is likeliest to begin its reply. A causal stream decides, if it has one."""
    problems = [task.problems[number] for number in numbers]
    prompts = [reply_prompt(engine.tokenizer, problem.messages) for problem in problems]
    spans = []
    for number, problem, prompt in zip(numbers, problems, prompts, strict=True):
        for letter in problem.letters:
            tokens = np.array(prompt + engine.tokenizer.encode(letter))
            spans.append(Span(tokens, start=len(prompt), prefix_group=number))

    model = engine.model.causal_stream or engine.model
    log_probs = iter(model.scorer.log_probs(spans, Scoring("chain")))

    results = []
    for problem, prompt in zip(problems, prompts, strict=True):
        letter_log_probs = [next(log_probs) for _ in problem.letters]
        letter = problem.letters[int(np.argmax(letter_log_probs))]
        correct = letter == problem.key
        results.append(ProblemResult(correct=correct, tokens=len(prompt), passes=1, written=1, reply=letter))
    return results


def take(engine: Engine, task: ChatTask, config: DecodingConfig, runtime: Runtime) -> list[ProblemResult]:
    """Put the whole task to the model. Returns a result for each problem, on every rank."""
    shard = list(range(runtime.rank, len(task.problems), runtime.world_size))
    shard_results: dict[int, ProblemResult] = {}
    results: dict[int, ProblemResult] = {}
    with timings.measure(f"chat/{task.name}", runtime) as timing:
        for numbers in runtime.until_stopped(chunks(shard, config.batch_size)):
            if task.is_multiple_choice:
                batch_results = _choose_letters(engine, task, numbers)
            else:
                batch_results = _write_replies(engine, task, numbers, config)
            shard_results.update(zip(numbers, batch_results, strict=True))
        for rank_results in runtime.gather(shard_results):
            results |= rank_results
        timing.amount = sum(result["passes"] for result in results.values())
    return [results[number] for number in range(len(task.problems))]


def summarize(task: ChatTask, results: list[ProblemResult], context: int) -> ChatTaskScore:
    accuracy = sum(result["correct"] for result in results) / len(results)
    n_passes = sum(result["passes"] for result in results)
    n_written = sum(result["written"] for result in results)
    return ChatTaskScore(
        accuracy=accuracy,
        centered=(accuracy - task.baseline) / (1 - task.baseline),
        n=len(results),
        forward_passes=n_passes,
        tokens_a_pass=None if task.is_multiple_choice else n_written / n_passes,
        over_context=sum(result["tokens"] > context for result in results),
    )


def chatcore(scores: Mapping[str, ChatTaskScore], names: Sequence[str] = CHATCORE) -> float | None:
    """The mean centred accuracy of the named tasks, or None if any of them was not run."""
    if any(name not in scores for name in names):
        return None
    return sum(scores[name]["centered"] for name in names) / len(names)
