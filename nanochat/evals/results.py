"""The records that the evaluation commands write with --json, and that tables and reports read.

Their keys are public. In them, `chain` is the left-to-right (chain-rule) likelihood, `bound` is the ELBO, and a
`share` is a fraction. A centred accuracy is 0 for guessing and 1 for a perfect score.
"""

from typing import NotRequired, TypedDict

# base_eval and compare


class PairedDifference(TypedDict):
    """This model minus the first of a comparison, on the same items."""

    value: float
    margin: float  # half of the 95% interval


class BpbResult(TypedDict):
    """Bits per byte."""

    train: float
    val: float
    is_bound: bool  # whether those two come from the ELBO, and so are upper bounds
    chain: float | None  # left to right, on a sample of validation positions; None for an objective without scoring
    chain_standard_error: float | None
    chain_4: float | None  # the same at 4 tokens a pass; None unless the model is a denoiser
    chain_4_standard_error: float | None
    # Only for a model with a draft head. Both are exact, and on the same tokens as `val`.
    parallel: NotRequired[float]  # at one pass a block
    parallel_without_masks: NotRequired[float]  # the same, if the head reads the clean stream alone
    causal_share: float  # the fraction of the sampled positions that a denoiser left to its causal stream
    unigram: float  # of a model that knows only how often each token occurs
    tokens: int  # of each split
    rows: str  # a digest of the validation rows: two results can be compared only if it is the same
    distinct_share: float  # the fraction of the validation tokens that are not repeats
    chain_positions: int
    ranks: int
    seed: int
    difference: NotRequired[PairedDifference]  # in `chain`; from compare, if the first model has the same rows


class ItemResult(TypedDict):
    """One item of a task, as its `items_file` has it."""

    line: int  # in the task's file, from 0
    tokens: int  # of its longest prompt, with the answer
    scored: int  # tokens, over all its options
    causal: int  # how many of those a denoiser left to its causal stream
    correct: bool
    mean_losses: NotRequired[list[float | None]]  # of each option; None for one that was not scored to its end
    mean_loss_lower_bounds: NotRequired[list[float]]  # only if some mean loss is None


class TaskResult(TypedDict):
    """One task of CORE, or of another bundle."""

    accuracy: float
    centered: float
    n: int  # items
    over_context: int  # items whose prompt is longer than the context that the model was trained on
    causal_share: float  # the fraction of the scored tokens that a denoiser left to its causal stream
    seconds: float
    input_tokens: int
    items_file: str  # has a record for each item
    difference: NotRequired[PairedDifference]  # from compare, for every model but the first


class CoreResult(TypedDict):
    name: str  # "CORE" only for the whole of CORE's bundle
    score: float  # the mean of the tasks' centred accuracies
    scoring: str  # the value of --scoring
    method: str  # how this model's answers were scored, in words
    causal_share: float  # the mean over the tasks
    max_per_task: int  # -1 is all
    bundle: str
    baselines_sha256: str
    tasks: dict[str, TaskResult]  # by label
    # With --scoring=bound:
    draws: NotRequired[int]
    seed: NotRequired[int]
    stride: NotRequired[int]
    # From compare:
    wins: NotRequired[int]  # tasks on which no other model is as accurate
    difference: NotRequired[PairedDifference]  # for every model but the first


class ConversionFacts(TypedDict):
    """Of a run that --init-from started. The counts are its own, without its parent's."""

    parent: str
    parent_is_chat: bool
    tokens: int
    flops: float


class ModelFacts(TypedDict):
    """What went into a model. Of a Hugging Face model, only the first three are known."""

    objective: str
    recipe: str  # the objective's title
    context: int
    step: NotRequired[int]
    tokens: NotRequired[int | None]  # trained on, with any that it inherited
    training_flops: NotRequired[float | None]  # likewise; None for a chat model
    inherited_flops: NotRequired[float]
    conversion: NotRequired[ConversionFacts]
    is_chat: NotRequired[bool]  # present if so
    ar_share: NotRequired[float | None]  # the fraction of the FLOPs that went to next-token prediction
    epochs: NotRequired[float | None]
    epochs_begun: NotRequired[int | None]  # all that nanochat's own checkpoints say about epochs
    # From a pretraining run's own validations, up to this step. None if there were none.
    last_val_bpb: NotRequired[float | None]
    min_val_bpb: NotRequired[float | None]


class BaseResult(ModelFacts):
    """What `base_eval --json` writes. `compare --json` has one for each model."""

    bpb: NotRequired[BpbResult]
    core: NotRequired[CoreResult]
    samples: NotRequired[list[str]]  # from base_eval
    causal: NotRequired["BaseResult"]  # of a block model's causal stream; the other keys are then its denoiser's


# chat_eval


class ChatDecoding(TypedDict):
    """How the replies were decoded. An option that the model does not heed is left out."""

    temperature: float
    top_k: int
    seed: int
    mode: NotRequired[str]
    order: NotRequired[str]
    block: NotRequired[int]
    steps: NotRequired[int | None]
    refine: NotRequired[float]
    threshold: NotRequired[float]
    max_tokens: int
    samples: int  # replies a problem; any that is right counts
    calculator: bool


class ProblemResult(TypedDict):
    """One problem of a chat task, as its `items_file` has it."""

    correct: bool
    tokens: int  # of the prompt
    passes: int  # forward passes, over all its samples
    written: int  # tokens, likewise
    reply: str  # the first sample, or the letter that was chosen


class ChatTaskScore(TypedDict):
    accuracy: float
    centered: float
    n: int  # problems
    forward_passes: int
    tokens_a_pass: float | None  # None for multiple choice
    over_context: int  # problems whose prompt is longer than the context that the model was trained on


class ChatTaskResult(ChatTaskScore):
    problems_sha256: str
    items_file: str  # has a record for each problem


class ChatResult(TypedDict):
    """What `chat_eval --json` writes, and `compare --json` under a chat model's key "chat"."""

    objective: str
    recipe: str
    decoding: ChatDecoding
    choices: str  # how the letters of multiple choice were scored, in words
    tasks: dict[str, ChatTaskResult]  # by name
    chatcore: float | None  # None unless all five of its tasks were run


# decode_eval


class DecodingResult(TypedDict, total=False):
    """A row of decode_eval: a model under one decoding config, or a baseline. `--json` has them by their labels."""

    # Without --judge:
    kinds: dict[str, float]  # the accuracy on each kind of question
    accuracy: float  # the fraction of the replies that are exactly right
    ended: float  # the fraction that ended within the limit; not for the baseline
    # With --judge:
    perplexity: float
    perplexity_standard_error: float
    entropy: float  # of the tokens within a text, in nats
    texts: int
    length: float  # the mean, in tokens
    # Speed; not for a baseline:
    tokens_a_pass: float
    tokens_a_second: float
    batch_size: int


class RecordedDecoding(DecodingResult):
    """The same, as it is kept for the HTML report."""

    test: str  # what was measured, in words: results with the same test can be compared
    way: str  # the decoding options, in words
