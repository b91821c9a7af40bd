"""A model under evaluation, with what a table must say about it and what identifies its results."""

from dataclasses import dataclass

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.files import json_digest
from nanochat.common.runtime import Runtime
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals import store
from nanochat.evals.core import Encode
from nanochat.evals.hf import HuggingFaceModel
from nanochat.evals.results import ConversionFacts, ModelFacts
from nanochat.inference.scoring import Scorer
from nanochat.objectives.language_model import LanguageModel


@dataclass(frozen=True)
class EvaluatedModel:
    name: str  # heads its column
    scorer: Scorer
    encode: Encode
    digest: str  # of the weights, their config and the tokenizer
    forward_flops: float  # a token, roughly
    facts: ModelFacts
    # A Hugging Face model has neither of these, and so gets no bpb and no samples.
    tokenizer: Tokenizer | None = None
    model: LanguageModel | None = None


def title(checkpoint: Checkpoint) -> str:
    """The objective's, with the part of the recipe that only the trainer knows."""
    return with_short_rows(checkpoint.make_objective().title, checkpoint.meta.get("short_share", 0.0))


def with_short_rows(objective_title: str, short_share: float) -> str:
    return f"{objective_title}, {100 * short_share:g}% short rows" if short_share else objective_title


def facts_of(checkpoint: Checkpoint) -> ModelFacts:
    """What went into a model, with anything that it inherited from the model that its run started from."""
    meta = checkpoint.meta
    inherited = meta.get("inherited") or {"tokens": 0, "flops": 0}
    facts = ModelFacts(
        objective=checkpoint.objective,
        recipe=title(checkpoint),
        context=checkpoint.config.sequence_len,
        step=checkpoint.step,
        tokens=None,
        training_flops=None,
        inherited_flops=inherited["flops"],
        ar_share=None,
        epochs=None,
        epochs_begun=None,
    )
    if "dataloader_state_dict" in meta:
        facts["epochs_begun"] = meta["dataloader_state_dict"].get("epoch")
    if checkpoint.has_training_on_record:
        facts["tokens"] = inherited["tokens"] + checkpoint.step * meta["total_batch_size"]
    if checkpoint.source == "base" and checkpoint.has_training_on_record:
        own_flops, own_next_token_flops = checkpoint.flops()
        flops = inherited["flops"] + own_flops
        next_token_flops = inherited["flops"] + own_next_token_flops  # inherited FLOPs count as next-token
        facts["training_flops"] = flops
        facts["ar_share"] = next_token_flops / flops if flops else None
    if checkpoint.source != "base":
        facts["is_chat"] = True
    elif "tag" in inherited:
        facts["conversion"] = ConversionFacts(
            parent=inherited["tag"],
            parent_is_chat=inherited.get("source", "base") != "base",
            tokens=checkpoint.step * meta["total_batch_size"],
            flops=checkpoint.flops()[0],
        )
    if checkpoint.source == "base":
        facts["epochs"] = meta.get("epochs")
        facts["last_val_bpb"] = meta.get("val_bpb")
        totals = meta.get("loop_state", {})
        # The best step is never step 0, which a converted run may not get back to. Older runs have only the latter.
        facts["min_val_bpb"] = totals.get("best_val_bpb") or totals.get("min_val_bpb")
    return facts


def identity(checkpoint: Checkpoint) -> str:
    """A digest of the weights and of how they are read. It does not depend on the model's name."""
    config = checkpoint.config.to_json()  # with the architecture, which nanochat's metadata does not give
    code = store.outside_code(type(checkpoint.make_objective()))
    return json_digest([checkpoint.digest, config, checkpoint.objective, checkpoint.meta.get("recipe"), *code])


def from_checkpoint(checkpoint: Checkpoint, runtime: Runtime) -> list[EvaluatedModel]:
    """The model, and after it its causal stream if it has one: a causal score must not pass for a denoiser's."""
    tokenizer = checkpoint.tokenizer()
    model = checkpoint.load(runtime)
    model.network.freeze()
    streams = {" denoiser": model, " causal": model.causal_stream} if model.causal_stream else {"": model}
    return [
        EvaluatedModel(
            name=checkpoint.name + suffix,
            scorer=stream.scorer,
            encode=tokenizer.encode_document,
            digest=json_digest([identity(checkpoint), tokenizer.digest, suffix]),
            forward_flops=checkpoint.config.flops_per_token() / 3,  # the backward pass is the other two thirds
            facts=facts_of(checkpoint),
            tokenizer=tokenizer,
            model=stream,
        )
        for suffix, stream in streams.items()
    ]


def from_hugging_face(path: str, runtime: Runtime) -> EvaluatedModel:
    model = HuggingFaceModel(path, runtime)
    return EvaluatedModel(
        name=path,
        scorer=model.scorer,
        encode=model.encode_document,
        digest=model.digest(),
        forward_flops=2 * model.network.num_parameters(),
        facts=ModelFacts(objective="ar", recipe="AR (Hugging Face)", context=model.context),
    )
