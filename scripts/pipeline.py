"""The stages of a speedrun. All flags and files are checked here, before the first stage starts."""

import argparse
import importlib.util
import json
import os
from pathlib import Path

import torch

from nanochat import dataset, units
from nanochat.data import importer, shards, world, world_tasks
from nanochat.data.tokenizer import Tokenizer, tokenizer_path
from nanochat.errors import UserError
from nanochat.evals import bundle, speed
from nanochat.files import base_dir, json_digest
from nanochat.objectives import DEFAULT_OBJECTIVE, OBJECTIVES
from nanochat.runtime import Runtime, check_gpu_count, choose_device_type, choose_dtype, is_hopper
from nanochat.train import checkpoint
from nanochat.train.plan import Plan, make_plan
from scripts import base_train, compare, data_import, tok_train
from scripts.chat_stages import WORLD_SEED, ChatStages
from scripts.stages import Stage, python, refuse_other_run, torchrun

TOKENIZER_SHARDS = 8  # what nanochat's speedrun trains its tokenizer on
WAYS = ("default", "order=ancestral,steps=4", "order=ancestral,steps=2", "mode=speculative")


class Pipeline:
    def __init__(self, args: argparse.Namespace, bench_home: Path):
        self.args, self.bench_home = args, bench_home
        self.config = f"--config={args.config}"
        self.generated = bool(args.world_documents) and not args.data
        self.bundle_path = args.eval_bundle or (str(base_dir() / "demo_bundle") if self.generated else None)
        self.flags = [
            self.config,
            *([f"--device-batch-size={args.device_batch_size}"] if args.device_batch_size else []),
        ]
        self.train_tasks = [f"--eval-bundle={self.bundle_path}"] if self.bundle_path else []
        # A run on the user's own text downloads nothing.
        self.has_tasks = bool(self.bundle_path) or not args.data or (base_dir() / "eval_bundle").exists()
        self.table_tasks = self.train_tasks if self.has_tasks else ["--only=bpb"]
        self.train_tasks += [] if self.has_tasks else ["--core-metric-every=-1"]

        self.tokenizer = Tokenizer.load() if tokenizer_path().exists() else None
        wanted = tok_train.build_parser().parse([self.config]).vocab_size
        self.vocab_size = self.tokenizer.vocab_size if self.tokenizer else wanted
        # Text with few different words gives fewer tokens than were asked for, which is no mismatch.
        if self.tokenizer and wanted not in (self.vocab_size, tok_train.asked_vocab_size()):
            raise UserError(
                f"{tokenizer_path()} has {self.vocab_size} tokens, and {args.config} is made for {wanted}. "
                "It is never overwritten: unset NANOCHAT_BASE_DIR, or set it to a new folder."
            )
        kind = choose_device_type(base_train.parse(self.flags).device_type, args.nproc or 1)
        self.card = Runtime(torch.device(kind))
        plans = [self._plan(objective) for objective in args.objectives]
        if len({plan.settings.tag for plan in plans}) < len(plans):
            raise UserError(f"{args.config} gives two objectives one model-tag. Move it to [base_train.OBJECTIVE].")
        self.ranks = self._choose_ranks(plans)
        plans = [self._fitted(plan, self.ranks) for plan in plans]
        for plan in plans:
            plan.micro_batches(self.ranks)

        first_data, *more_data = self._data()
        tokenizer = Stage(
            f"Train the tokenizer: {self.vocab_size} tokens", bool(self.tokenizer), python("tok_train", self.config)
        )
        tags = [plan.settings.tag for plan in plans]
        evaluation = compare.build_parser().parse(tags + self.flags + self.table_tasks)
        table = Stage(
            "Compare the models, reusing saved results",
            False,
            torchrun(self.ranks, "compare", *tags, *self.flags, *self.table_tasks),
        )
        self.stages = [self._tasks(evaluation)] if self.has_tasks else []
        self.stages += [first_data, tokenizer, *more_data, *map(self._training, plans), table]
        judges = [plan.settings.tag for plan in plans if not OBJECTIVES[plan.settings.objective].loss_is_bound]
        if judges and not self.generated:
            ways = ["--judge", judges[0], "--samples=64", "--max-tokens=32", "--ways", *WAYS]
            self.stages.append(Stage("Measure quality against passes", False, python("decode_eval", *tags, *ways)))
        self.has_chat = bool(args.chat_data) or not args.data
        if args.rl and not self.has_chat:
            raise UserError("--rl starts from fine-tuned models, and --data alone makes none. Add --chat-data FILE.")
        self.stages += (
            ChatStages(args, self.ranks, self.generated, self._run_flags).stages(plans) if self.has_chat else []
        )
        self.stages += [Stage("Add the rest to the report", False, table.argv)] * (self.stages[-1] is not table)
        # Models that can infill come first, and their base models last, for the page's infill tab.
        infilling = [plan.settings.tag for plan in plans if "infill" in OBJECTIVES[plan.settings.objective].controls]
        first = list(dict.fromkeys(infilling + tags))
        served = [*first, *(f"base/{tag}" for tag in infilling)] if self.has_chat else [f"base/{tag}" for tag in first]
        served += [f"rl/{tag}" for tag in first if args.rl]
        self.serve_flags = [word for name in served for word in ("-g", name)]

    def _run_flags(self, objective: str) -> list[str]:
        flags = [*self.flags, f"--objective={objective}"]
        if (run := os.environ.get("WANDB_RUN", "dummy")) != "dummy":
            flags.append(f"--run-name={run}-{objective}")
        return flags

    def _train_flags(self, objective: str) -> list[str]:
        flags, recipes = self._run_flags(objective) + self.train_tasks, OBJECTIVES[objective].recipes
        if self.args.recipe == "best" and OBJECTIVES[objective].loss_is_bound:
            flags += ["--recipe=best"] * (recipes["best"] != recipes["plain"])
            flags += [f"--target-flops={self._plan(DEFAULT_OBJECTIVE).flops}"]
        hopper = self.card.device.type == "cuda" and is_hopper()
        return flags + ["--fp8"] * bool(self.args.fp8_on_hopper and hopper and importlib.util.find_spec("torchao"))

    def _plan(self, objective: str) -> Plan:
        return make_plan(base_train.parse(self._train_flags(objective)), self.vocab_size)

    def _fitted(self, plan: Plan, ranks: int) -> Plan:
        return plan.fitted(ranks, self.card.memory, choose_dtype(self.card.device).itemsize)

    def _choose_ranks(self, plans: list[Plan]) -> int:
        gpus = torch.cuda.device_count() if self.card.device.type == "cuda" else 0
        dividing = [n for n in range(1, gpus + 1) if all(self._fitted(plan, n).divides(n) for plan in plans)]
        ranks = self.args.nproc or max(dividing, default=1)
        if gpus:
            check_gpu_count(ranks)
        reason = "" if self.args.nproc else f": the most that divide the batch of {plans[0].batch_size} tokens"
        self.hardware = (
            f"Using {ranks} of {gpus} GPU(s){reason}" if gpus else f"Using {ranks} process(es) and no CUDA GPU"
        )
        return ranks

    def _tasks(self, evaluation: argparse.Namespace) -> Stage:
        if self.generated and not self.args.eval_bundle:
            folder = Path(evaluation.eval_bundle)
            return Stage("Write the demo's tasks", False, action=lambda: world_tasks.write_bundle(folder, WORLD_SEED))
        if evaluation.eval_bundle:
            tasks = bundle.open_bundle(evaluation.eval_bundle, evaluation.tasks).tasks
            return Stage(f"Check {len(tasks)} tasks", False, action=lambda: all(task.read() for task in tasks))
        return Stage("Download the CORE tasks", (base_dir() / "eval_bundle").exists(), action=bundle.download)

    def _data(self) -> list[Stage]:
        """One stage before the tokenizer's, and perhaps one after it."""
        args = self.args
        flags = [self.config, *([f"--text-field={args.text_field}"] if args.text_field else []), *(args.data or ["-"])]
        importing = data_import.build_parser().parse(flags)
        if args.data:
            files, _ = importer.list_sources(args.data)
            options = importing.text_field, importing.max_chars, importing.max_documents
            done = importer.is_imported(importer.describe(files, *options))
            return [Stage(f"Import {len(files)} file(s)", done, python("data_import", *flags))]
        if self.generated:
            documents = list(world.documents(args.world_documents, WORLD_SEED))
            origin = {"world": json_digest(documents), "max_chars": importing.max_chars}
            return [
                Stage(
                    f"Generate {len(documents)} documents of the demo's world",
                    importer.is_imported(origin),
                    action=lambda: importer.import_documents(documents, importing.max_chars, origin),
                )
            ]
        if shards.read_dir() != shards.write_dir():
            return [Stage(f"Use the shards in {shards.read_dir()}", True)]
        total = dataset.build_parser().parse([self.config]).num_files
        counts = [total] if 0 < total <= TOKENIZER_SHARDS else [TOKENIZER_SHARDS, total]
        return [
            Stage(
                f"Download {n if n > 0 else 'all'} shard(s) of ClimbMix",
                not dataset.missing_shards(n),
                python("dataset", self.config, f"--num-files={n}"),
            )
            for n in counts
        ]

    def _training(self, plan: Plan) -> Stage:
        settings = plan.settings
        if saved := checkpoint.newest(checkpoint.tag_dir(settings.tag)):
            refuse_other_run(saved, settings.differences(saved.meta.get("user_config", {})))
            saved.check(self.tokenizer or Tokenizer.load())
        title = (
            f"Pretrain {settings.tag}, {OBJECTIVES[settings.objective].name_of(plan.recipe)}: "
            f"{plan.steps} steps, {units.count(plan.tokens)} tokens, {plan.flops:.1e} FLOPs"
        )
        measured = speed.saved_speed(self.bench_home, plan, self.card.device_name, self.ranks)
        seconds = plan.flops / json.loads(measured.read_bytes())["budget_flops_a_second"] if measured.exists() else None
        argv = torchrun(self.ranks, "base_train", *self._train_flags(settings.objective), "--resume")
        title += f", about {units.duration(seconds)} by bench" if seconds else ""
        return Stage(title, bool(saved and saved.step == plan.steps), argv, flops=plan.flops, seconds=seconds)
