"""RL: a chat model answers questions several times, and is moved towards the answers that beat their question's mean.

This is REINFORCE with that mean as the baseline. The gradient is that of the very distribution that drew each token,
temperature and top-k included. So a model is rolled out in the way whose exact likelihood is its left-to-right score.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanochat.checkpoint.checkpoint import Checkpoint, newest, tag_dir
from nanochat.checkpoint.meta import CheckpointMeta, DataState, LoopState
from nanochat.common import timings
from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime
from nanochat.data.conversation import READER_VERSION
from nanochat.engine import Engine
from nanochat.evals import chat
from nanochat.inference.sampling import SamplingParams, candidates
from nanochat.inference.scoring import Scoring, ScoringRequest, Span
from nanochat.inference.sequence import Update
from nanochat.objectives.batch import Batch
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.protocol import RowFlops
from nanochat.train import head_upkeep
from nanochat.train.chat_settings import RlSettings, SftSettings
from nanochat.train.finetuning import origin, out_tag, start_from
from nanochat.train.inheritance import handed_down, inherit
from nanochat.train.loop import is_due
from nanochat.train.metrics import Evaluations, RolloutMetrics
from nanochat.train.optimizer import LearningRates, Schedule
from nanochat.train.settings import Settings
from nanochat.train.stage import Setup, StepData

MUON_MOMENTUM = 0.95
REPLY_TOKENS = 512  # with its prompt. It turns --device-batch-size, which counts replies, into tokens a pass.
VERSION_1_NOTE = (
    "This run began under an earlier release, and keeps its rewards. The first #### N of a right reply is the answer, "
    "calls given as parts are left out of that reply, and the calculator drops every comma. "
    "A new run, under another --out-tag, is marked as chat_eval marks."
)


# The loss


class PolicyBatch(NamedTuple):
    """The scoring requests that give the log-probabilities of one or more replies, and each token's weight."""

    requests: list[ScoringRequest]
    weights: list[np.ndarray]  # for each request's targets
    n_tokens: int  # that were drawn
    for_head: Batch | None = None  # the same replies, if the network has a draft head


def reply_of(sample: Update) -> head_upkeep.Reply:
    """Its tokens with the one that ended it, and which of them were drawn. The calculator's output was not."""
    tokens = sample.tokens if sample.end is None else [*sample.tokens, sample.end]
    return tokens, ~np.isin(range(len(tokens)), sample.forced)


def weighted_requests(
    policy: LanguageModel, prompt: list[int], sample: Update, advantage: float, limit: int, rng: np.random.Generator
) -> PolicyBatch:
    """The batch of one reply, whose drawn tokens each weigh `advantage`.

    AR needs one request for a reply, and masked diffusion one for each token. Of more than `limit` requests, a random
    `limit` stand for all, with weights that keep the gradient's mean.
    """
    tokens, was_drawn = reply_of(sample)
    span = Span(np.array(prompt + tokens), len(prompt))
    requests = list(policy.objective.scoring_requests(span, Scoring("chain")))
    ends = np.cumsum([len(request.targets) for request in requests])
    masks = np.split(was_drawn, ends[:-1])  # for each request's targets

    useful = [i for i, mask in enumerate(masks) if mask.any()]
    kept = sorted(rng.choice(useful, min(limit, len(useful)), replace=False))
    weights = [masks[i] * advantage * len(useful) / len(kept) for i in kept]
    return PolicyBatch([requests[i] for i in kept], weights, int(was_drawn.sum()))


class Policy:
    """The loss of RL: advantage × negative log-likelihood, under the distribution that drew each token."""

    def __init__(self, model: LanguageModel, sampling: SamplingParams):
        self.network = model.network
        self.backend = model.scorer.backend
        self.sampling = sampling

    def micro_batches(self, batch: PolicyBatch) -> list[PolicyBatch]:
        """Parts that take one forward pass each, so that one's activations are freed before the next."""
        parts: list[PolicyBatch] = []
        for indices in self.backend.batches(batch.requests):
            requests = [batch.requests[i] for i in indices]
            weights = [batch.weights[i] for i in indices]
            if parts:
                parts.append(PolicyBatch(requests, weights, n_tokens=0))
            else:  # what belongs to the whole batch goes with its first part
                parts.append(batch._replace(requests=requests, weights=weights))
        return parts

    def loss(self, batch: PolicyBatch) -> Tensor:
        device = self.network.device
        total = head_upkeep.loss(self.network, batch.for_head) if batch.for_head else torch.zeros((), device=device)
        for indices, logits in self.backend.logits(batch.requests):  # logits: (n, V)
            targets = torch.from_numpy(np.concatenate([batch.requests[i].targets for i in indices])).to(device)
            weights = torch.from_numpy(np.concatenate([batch.weights[i] for i in indices])).float().to(device)
            # The target's logit is not looked up among the candidates: rounding could drop the last of the top k.
            target_logits = logits.gather(-1, targets[:, None])[:, 0] / self.sampling.temperature
            candidate_logits, _ = candidates(logits, self.sampling)
            negative_log_probs = candidate_logits.logsumexp(-1) - target_logits
            total = total + (weights * negative_log_probs).sum()
        return total


# The stage


def check_settings(settings: RlSettings, world_size: int, n_questions: int) -> None:
    if not world_size <= settings.examples_per_step <= n_questions:
        raise UserError(
            f"--examples-per-step is {settings.examples_per_step}. It must be from the "
            f"{world_size} rank(s) to the {n_questions} question(s)."
        )
    if settings.temperature == 0 or settings.num_samples < 2 or settings.top_k == 1:
        raise UserError("RL learns from samples that differ. Raise --temperature, --top-k or --num-samples.")


def count_steps(settings: RlSettings, n_questions: int) -> int:
    if settings.num_iterations > 0:
        return settings.num_iterations
    return settings.num_epochs * (n_questions // settings.examples_per_step)


def reader_version(settings: RlSettings, parent: Checkpoint) -> int:
    """Of the rules that read the questions and mark the replies. A run ends under those that it began with."""
    saved = newest(tag_dir(out_tag(settings, parent), "rl")) if settings.resume else None
    return saved.meta.get("reader_version", 1) if saved else READER_VERSION


class Reinforcement:
    """A stage for the Trainer. A step's questions follow from its number, so its data has no state."""

    def __init__(
        self, settings: RlSettings, parent: Checkpoint, train: chat.ChatTask, test: chat.ChatTask, runtime: Runtime
    ):
        """Make all checks, and load the model. All ranks call it together."""
        self.settings = settings
        self.parent = parent
        self.sft_settings = inherit(SftSettings(), handed_down(parent))  # for whoever fine-tunes this model again
        self.train_task = train
        self.test_task = test
        self.runtime = runtime
        self.reader_version = reader_version(settings, parent)
        self.origin = origin(parent, settings.data, settings.val_data)
        check_settings(settings, runtime.world_size, len(train.problems))
        self.steps = count_steps(settings, len(train.problems))
        tokenizer, saved = start_from(parent, "rl", settings, self.origin, runtime)

        model = (saved or parent).load(runtime)
        actor = model.causal_stream or model  # the same weights, decoded in the cheapest exact way
        reply_tokens = min(actor.network.config.sequence_len, REPLY_TOKENS)
        actor.scorer.backend.tokens_at_once = settings.device_batch_size * reply_tokens
        tag = out_tag(settings, parent)
        self.engine = Engine(tag, actor, tokenizer, is_chat=True)
        self.sampling = SamplingParams(settings.temperature, settings.top_k, **actor.objective.exact_decoding)
        self.policy = Policy(actor, self.sampling)

        parent_flags = parent.meta.get("user_config", {})
        stored_settings = replace(
            settings,
            model_tag=parent.tag,
            model_step=parent.step,
            objective=parent.objective,
            sample_prompts=settings.sample_prompts or parent_flags.get("sample_prompts"),
            description=settings.description or parent_flags.get("description"),
            infill_example=settings.infill_example or parent_flags.get("infill_example"),
        )
        self.setup = Setup(
            source="rl",
            tag=tag,
            settings=stored_settings,
            runtime=runtime,
            model=model,
            tokenizer=tokenizer,
            learning_rates=LearningRates(
                settings.embedding_lr, settings.unembedding_lr, settings.matrix_lr, Settings.scalar_lr
            ),
            batch_size=settings.examples_per_step * settings.num_samples * settings.max_new_tokens,  # at the most
            steps=self.steps,
            flops=0,
            resume_from=saved,
            data_state={},
            lr_scale=settings.init_lr_frac,
            policy=self.policy,
            notes=[VERSION_1_NOTE] if self.reader_version == 1 else [],
        )

    def step_data(self, step: int) -> StepData:
        """Roll out this rank's questions. Their numbers run on from epoch to epoch, and seed their replies."""
        settings = self.settings
        first = step * settings.examples_per_step
        numbers = list(range(first + self.runtime.rank, first + settings.examples_per_step, self.runtime.world_size))
        sampling = replace(self.sampling, seed=settings.seed)
        rollouts = self._answer(self.train_task, numbers, settings.num_samples, sampling)
        micro_batches = []
        for number, answers in zip(numbers, rollouts, strict=True):
            batch = self._policy_batch(number, answers)._replace(for_head=self._head_batch(number, answers))
            micro_batches += self.policy.micro_batches(batch)
        steps_per_epoch = len(self.train_task.problems) // settings.examples_per_step
        return StepData(
            micro_batches,
            data_state={},
            flops=RowFlops(next_token=0, denoising=0),  # RL counts none
            epoch=1 + step // steps_per_epoch,
            rollouts=self._rollout_metrics(step, rollouts),
        )

    def _answer(
        self, task: chat.ChatTask, numbers: list[int], n_samples: int, sampling: SamplingParams
    ) -> list[chat.Answers]:
        """`n_samples` graded replies to each of these questions. Every rank must call it."""
        settings = self.settings
        config = chat.DecodingConfig(
            sampling,
            settings.max_new_tokens,
            n_samples,
            settings.device_batch_size,
            calculator=not settings.no_calculator,
            drops_all_commas=self.reader_version == 1,
        )
        questions_at_once = max(1, settings.device_batch_size // n_samples)
        answers: list[chat.Answers] = []
        for chunk in self.runtime.until_stopped(chat.chunks(numbers, questions_at_once)):
            answers += chat.answer(self.engine, task, chunk, config)
        self.runtime.gather(None)  # raises if any rank was stopped
        return answers

    def _policy_batch(self, number: int, answers: chat.Answers) -> PolicyBatch:
        """Of all replies to one question. The reward is 1 for a right reply, and 0 for a wrong one."""
        rng = np.random.default_rng([self.settings.seed, number])
        advantages = np.array(answers.right) - np.mean(answers.right)
        requests = []
        weights = []
        n_tokens = 0
        for sample, advantage in zip(answers.samples, advantages, strict=True):
            reply = weighted_requests(
                self.engine.model, answers.prompt, sample, advantage, self.settings.positions, rng
            )
            requests += reply.requests
            weights += reply.weights
            n_tokens += reply.n_tokens
        if not advantages.any():  # there is nothing to learn, but one pass of weight 0 gives every weight a gradient
            return PolicyBatch(requests[:1], weights[:1], n_tokens)
        return PolicyBatch(requests, weights, n_tokens)

    def _head_batch(self, number: int, answers: chat.Answers) -> Batch | None:
        if self.setup.model.network.draft_head is None:
            return None
        rng = np.random.default_rng([self.settings.seed, number, 1])
        replies = [reply_of(sample) for sample in answers.samples[: self.settings.device_batch_size]]
        return head_upkeep.make_batch(self.setup.model.objective, self.setup.tokenizer, answers.prompt, replies, rng)

    def _rollout_metrics(self, step: int, rollouts: list[chat.Answers]) -> RolloutMetrics:
        replies = []  # (reward, length) of each
        for answers in rollouts:
            lengths = [len(sample.tokens) for sample in answers.samples]
            replies += list(zip(answers.right, lengths, strict=True))
        of_all_ranks = [reply for of_rank in self.runtime.gather(replies) for reply in of_rank]
        reward, length = np.mean(of_all_ranks, axis=0).tolist()
        return RolloutMetrics(reward=reward, sequence_length=length, lrm=self._lr_factor(step))

    def _lr_factor(self, step: int) -> float:
        return 1 - self.progress(step)

    def schedule(self, step: int, data: StepData) -> Schedule:
        return Schedule(self._lr_factor(step), MUON_MOMENTUM, self.settings.weight_decay)

    def progress(self, step: int) -> float:
        return step / self.steps

    def validate(self, step: int, is_last: bool) -> None:
        """RL has no validation loss."""

    def evaluate(self, step: int, is_last: bool, totals: LoopState) -> Evaluations:
        """pass@k: the fraction of the test's questions that any of the first k replies gets right."""
        settings = self.settings
        runtime = self.runtime
        if not is_due(step, settings.eval_every, self.steps):
            return {}
        n_samples = min(settings.device_batch_size, settings.num_samples)
        n_questions = min(settings.eval_examples, len(self.test_task.problems))
        numbers = list(range(runtime.rank, n_questions, runtime.world_size))
        with timings.measure("pass@k", runtime, amount=n_questions):
            rollouts = self._answer(self.test_task, numbers, n_samples, replace(self.sampling, temperature=1.0))
        by_rank = runtime.gather([answers.right for answers in rollouts])
        right = np.array([question for of_rank in by_rank for question in of_rank])  # (n_questions, n_samples)
        pass_at = np.maximum.accumulate(right, axis=1).mean(0).tolist()
        runtime.print(f"step {step} | pass@1 {pass_at[0]:.4f} | pass@{n_samples} {pass_at[-1]:.4f}")
        return {f"pass@{k}": fraction for k, fraction in enumerate(pass_at, start=1)}

    def checkpoint_meta(self, step: int, data_state: DataState, totals: LoopState) -> CheckpointMeta:
        own: CheckpointMeta = {
            "objective": self.parent.objective,
            "sft_settings": self.sft_settings,
            "reader_version": self.reader_version,
        }
        return own | self.origin
