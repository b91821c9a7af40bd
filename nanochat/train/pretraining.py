"""Pretraining: a new, converted or resumed model, on the shards, by the plan."""

from dataclasses import asdict, replace

import torch

from nanochat.checkpoint import catalog, checkpoint
from nanochat.checkpoint.best import BestCopy
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.checkpoint.meta import CheckpointMeta, DataState, LoopState
from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime
from nanochat.data import shards
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals.evaluated_model import with_short_rows
from nanochat.model.gpt import GPT
from nanochat.objectives.ar import Autoregressive
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.noise import Noise
from nanochat.objectives.recipe import Recipe
from nanochat.train import conversion, data_start, mixing, resume, short_rows
from nanochat.train.metrics import Evaluations
from nanochat.train.monitor import Monitor
from nanochat.train.optimizer import Schedule
from nanochat.train.plan import Plan, make_plan
from nanochat.train.settings import Settings
from nanochat.train.stage import Setup, StepData


class Pretraining:
    """A stage for the Trainer."""

    def __init__(self, settings: Settings, runtime: Runtime):
        """Make all checks, and load the model, the data and the evaluations. All ranks call it together."""
        saved = starting_point(settings, runtime)
        parent = catalog.find(settings.init_from) if settings.init_from and not saved else None
        if parent:  # the settings may have only an estimate, from before its weights were downloaded
            settings = replace(settings, architecture=parent.config.architecture)
        weights_from = saved or parent
        tokenizer = weights_from.tokenizer() if weights_from else Tokenizer.load()
        plan = make_plan(settings, tokenizer.vocab_size, saved.meta if saved else None, tokenizer)
        if saved:
            check_resumable(saved, plan)
        runtime = runtime.for_training(weights_from.trained_in) if weights_from else runtime.for_training()
        plan = plan.fitted_to(runtime)
        plan.micro_batches(runtime.world_size)  # raises if the batch does not divide
        settings = plan.settings  # with the device batch that was fitted

        self.plan = plan
        self.runtime = runtime
        self.shards = shards.fingerprint("train")
        self.n_documents = shards.count_documents("train")
        if saved:
            resume.refuse_changes(saved, shards.changes(saved.meta.get("shards", {}), self.shards))
            model = saved.load(runtime)
            start = data_start.resumed(saved, settings)
            self.inherited = saved.meta.get("inherited")
        else:
            model = initial_model(plan, parent, tokenizer, runtime)
            start = (
                data_start.after_parent(parent, plan, self.shards) if parent else data_start.from_the_beginning(plan)
            )
            self.inherited = conversion.inherited_from(parent) if parent else None

        model.network.dropout = settings.dropout
        self.loader = data_start.make_loader(start, plan, tokenizer, runtime)
        self.data_seed = start.seed
        self.epochs_known = start.epochs_known
        # A checkpoint without this key dealt its rows in turn. Its run goes on so, for resuming must change no weight.
        self.deals_by_kind = saved.meta.get("deals_by_kind", False) if saved else True
        self.objective = model.objective
        self.ar_objective = Autoregressive(plan.config, Recipe())  # for the rows of --ar-share
        self.monitor = Monitor(plan, model, tokenizer, runtime)
        self.setup = Setup(
            source="base",
            tag=settings.tag,
            settings=settings,
            runtime=runtime,
            model=model,
            tokenizer=tokenizer,
            learning_rates=plan.learning_rates,
            batch_size=plan.batch_size,
            steps=plan.steps,
            flops=plan.flops,
            resume_from=saved,
            data_state=self.loader.state(),
            title=with_short_rows(model.objective.title, float(plan.short_rows.share)),
            fp8_recipe=settings.fp8_recipe if settings.fp8 else None,
        )

    def step_data(self, step: int) -> StepData:
        """Read this rank's rows, and let the objective noise them. Under --ar-share, some rows stay plain AR."""
        plan = self.plan
        settings = plan.settings
        ar_rows = plan.ar_rows(step)
        own_rows = plan.rows - ar_rows
        pieces = plan.short_rows.pieces(step)
        deal = mixing.deal_by_kind if self.deals_by_kind else mixing.deal_in_turn
        micro_batches = []
        for dealt in deal(plan.rows, ar_rows, settings.device_batch_size, self.runtime.rank, self.runtime.world_size):
            is_ar = torch.from_numpy(dealt.is_ar)  # (B,)
            noise = Noise(settings.seed, step, dealt.first_own_row, own_rows)
            rows = self.objective.training_rows(next(self.loader), noise)  # (B, T+1)
            if is_ar.any():
                micro_batches.append(self.ar_objective.training_batch(rows[is_ar], noise))
            if not is_ar.all():
                micro_batches.append(short_rows.training_batch(self.objective, rows[~is_ar], noise, pieces))

        flops = plan.step_flops(ar_rows, pieces)
        is_mixed = ar_rows > 0 and own_rows > 0
        state = self.loader.state()
        epoch = self.loader.epoch if self.epochs_known else state["position"]["epoch"]
        return StepData(micro_batches, state, flops, epoch, is_mixed)

    def schedule(self, step: int, data: StepData) -> Schedule:
        return self.plan.schedule(step)

    def progress(self, step: int) -> float:
        return step / self.plan.steps

    def validate(self, step: int, is_last: bool) -> float | None:
        return self.monitor.validate(step)

    def evaluate(self, step: int, is_last: bool, totals: LoopState) -> Evaluations:
        scores = self.monitor.score(step)
        self.monitor.print_samples(step)
        return scores

    def checkpoint_meta(self, step: int, data_state: DataState, totals: LoopState) -> CheckpointMeta:
        settings = self.plan.settings
        meta: CheckpointMeta = {
            "objective": settings.objective,
            "device_batch_size": settings.device_batch_size,
            "max_seq_len": settings.max_seq_len,
            "total_batch_size": self.plan.batch_size,
            "inherited": self.inherited,
            "shards": self.shards,
            "deals_by_kind": self.deals_by_kind,
            "carries_ar_rows": self.plan.ar_mix.carries,
            "short_share": float(self.plan.short_rows.share),
            "data_seed": self.data_seed,
        }
        return meta | self._place_in_the_data(data_state)

    def _place_in_the_data(self, data_state: DataState) -> CheckpointMeta:
        unique_tokens = self.plan.unique_tokens
        if unique_tokens:
            served = data_state["tokens_served"]
            return {"epochs": served / unique_tokens, "unique_tokens": unique_tokens, "tokens_served": served}
        epochs = sum(self.runtime.gather(data_state["documents_served"])) / self.n_documents
        return {"epochs": epochs if self.epochs_known else None, "dataloader_state_dict": data_state["position"]}


# Where the weights start


def initial_model(plan: Plan, parent: Checkpoint | None, tokenizer: Tokenizer, runtime: Runtime) -> LanguageModel:
    """With random weights, or those of the model that --init-from names."""
    network = GPT(plan.config, runtime.device, runtime.dtype).initialize(plan.settings.seed)
    if parent:
        if parent.folder == checkpoint.tag_dir(plan.settings.tag):
            raise UserError(f"This run would be saved over {parent.tag}, its start. Choose another --model-tag.")
        conversion.take_weights(network, parent)
        tokenizer.keep()
    return LanguageModel(network, plan.objective)


def starting_point(settings: Settings, runtime: Runtime) -> Checkpoint | None:
    """The checkpoint that --resume or --resume-from-step continues, if any."""
    if settings.resume_from_step == -1:
        return resume.starting_point(checkpoint.tag_dir(settings.tag), settings, runtime)
    return _given_step(settings, runtime)


def check_resumable(saved: Checkpoint, plan: Plan) -> None:
    if saved.is_of_earlier_nanochat:
        raise UserError(
            f"{saved.tag} is from an earlier revision of nanochat, whose optimizer is not this one, so it cannot be "
            f"resumed. Train on from its weights with --init-from={saved.tag}@{saved.step} and a new --model-tag."
        )
    resume.refuse_changes(saved, _model_changes(saved, plan))
    if saved.step > plan.steps:
        raise UserError(f"Step {saved.step} is past this run's {plan.steps} steps. Raise --num-iterations.")


def _given_step(settings: Settings, runtime: Runtime) -> Checkpoint:
    """Unlike --resume, --resume-from-step lets the learning rates and the horizon change."""
    if settings.resume:
        raise UserError("--resume takes the newest checkpoint, and --resume-from-step a given one. Pass one of them.")
    saved = catalog.find(settings.tag, settings.resume_from_step)
    if isinstance(saved, BestCopy):
        raise UserError(
            f"Step {saved.step} of {saved.tag} was kept as its best, without the optimizer's state. "
            f"Resume from one of these: {checkpoint.saved_steps(saved.folder)}."
        )
    damage = runtime.gather(saved.damage(to_resume=True) if runtime.rank == 0 else None)[0]
    if damage:
        raise UserError(f"In {saved.folder}, {damage}. Restore the optimizer files of all ranks, or pick another step.")
    if not settings.overwrite:  # later checkpoints would be replaced, or loaded as if they were this run's result
        resume.refuse_to_overwrite(saved.folder, "Go on from that step", after=saved.step)
    return saved


def _model_changes(saved: Checkpoint, plan: Plan) -> list[str]:
    """In what no way of resuming may change: the objective, the network, the recipe, the batch and the text."""
    was = {
        "objective": saved.objective,
        **asdict(saved.config),
        **asdict(saved.make_objective().recipe),
        "short_share": saved.meta.get("short_share", 0.0),
        "total_batch_size": saved.meta["total_batch_size"],
        "unique_tokens": saved.meta.get("unique_tokens"),
    }
    now = {
        "objective": plan.settings.objective,
        **asdict(plan.config),
        **asdict(plan.recipe),
        "short_share": float(plan.short_rows.share),
        "total_batch_size": plan.batch_size,
        "unique_tokens": plan.unique_tokens,
    }
    return [f"{key} was {was[key]} and is now {now[key]}" for key in was if key in now and was[key] != now[key]]
