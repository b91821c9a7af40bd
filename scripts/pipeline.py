"""The stages of a speedrun. All flags and files are checked here, before the first stage starts."""

import argparse
import os
from pathlib import Path

import torch

from nanochat import dataset, units
from nanochat.data import importer, readers, shards, world, world_chat, world_tasks
from nanochat.data.tokenizer import Tokenizer, tokenizer_path
from nanochat.errors import UserError
from nanochat.evals import bundle
from nanochat.files import base_dir, json_digest
from nanochat.objectives import OBJECTIVES
from nanochat.runtime import check_gpu_count, choose_device_type
from nanochat.train import checkpoint, finetuning
from nanochat.train.plan import Plan, count_micro_batches, make_plan
from nanochat.train.settings import Settings, SftSettings
from scripts import base_train, chat_sft, compare, data_import, tok_train
from scripts.stages import Stage, python, torchrun
from tasks import custom

TOKENIZER_SHARDS = 8  # what nanochat's speedrun trains its tokenizer on
WORLD_SEED = 0


class Pipeline:
    def __init__(self, args: argparse.Namespace):
        self.args = args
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
        plans = [self._plan(objective) for objective in args.objectives]
        if len({plan.settings.tag for plan in plans}) < len(plans):
            raise UserError(f"{args.config} gives two objectives one model-tag. Move it to [base_train.OBJECTIVE].")
        self.ranks = self._choose_ranks(plans)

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
        self.has_chat = bool(args.chat_data) or not args.data
        self.stages += self._chat(plans) if self.has_chat else []
        # Models that can infill come first, and their base models last, for the page's infill tab.
        infilling = [plan.settings.tag for plan in plans if "infill" in OBJECTIVES[plan.settings.objective].controls]
        first = list(dict.fromkeys(infilling + tags))
        served = [*first, *(f"base/{tag}" for tag in infilling)] if self.has_chat else [f"base/{tag}" for tag in first]
        self.serve_flags = [word for name in served for word in ("-g", name)]

    def _run_flags(self, objective: str) -> list[str]:
        flags = [*self.flags, f"--objective={objective}"]
        if (run := os.environ.get("WANDB_RUN", "dummy")) != "dummy":
            flags.append(f"--run-name={run}-{objective}")
        return flags

    def _plan(self, objective: str) -> Plan:
        settings = Settings.from_flags(base_train.build_parser().parse(self._run_flags(objective) + self.train_tasks))
        return make_plan(settings, self.vocab_size)

    def _choose_ranks(self, plans: list[Plan]) -> int:
        gpus = torch.cuda.device_count() if choose_device_type(plans[0].settings.device_type, 1) == "cuda" else 0
        dividing = [n for n in range(1, gpus + 1) if all(plan.divides(n) for plan in plans)]
        ranks = self.args.nproc or max(dividing, default=1)
        if gpus:
            check_gpu_count(ranks)
        for plan in plans:
            plan.micro_batches(ranks)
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
            files, _ = readers.list_files(args.data)
            done = importer.is_imported(importer.describe_files(files, importing.text_field, importing.max_chars))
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
        counts = [total] if self.tokenizer or 0 < total <= TOKENIZER_SHARDS else [TOKENIZER_SHARDS, total]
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
        flags = self._run_flags(settings.objective) + self.train_tasks
        saved = checkpoint.newest(checkpoint.tag_dir(settings.tag))
        if saved:
            _refuse_other_run(saved, settings.differences(saved.meta.get("user_config", {})))
            saved.check(self.tokenizer or Tokenizer.load())
            flags.append(f"--resume-from-step={saved.step}")
        title = (
            f"Pretrain {settings.tag}, {OBJECTIVES[settings.objective].recipe}: "
            f"{plan.steps} steps, {units.count(plan.tokens)} tokens, {plan.flops:.1e} FLOPs"
        )
        return Stage(
            title,
            bool(saved and saved.step == plan.steps),
            torchrun(self.ranks, "base_train", *flags),
            flops=plan.flops,
        )

    def _chat(self, plans: list[Plan]) -> list[Stage]:
        if self.args.chat_data or not self.generated:
            data = ["--data", *self.args.chat_data] if self.args.chat_data else []
            if data:
                custom.sft_mixtures(self.args.chat_data, None)
            return [self._fine_tuning(plan, data) for plan in plans]
        folder, count = base_dir() / "demo_chat", self.args.world_documents // 4
        data = ["--data", str(folder / "train.jsonl"), "--val-data", str(folder / "val.jsonl")]
        quiz = [*(plan.settings.tag for plan in plans), "-i", "sft", "--questions", str(folder / "test.jsonl")]
        return [
            Stage(
                f"Generate {count} conversations",
                False,
                action=lambda: world_chat.write_files(folder, count, WORLD_SEED),
            ),
            *(self._fine_tuning(plan, data) for plan in plans),
            Stage("Ask the chat models held-out questions", False, python("decode_eval", *quiz)),
        ]

    def _fine_tuning(self, plan: Plan, data: list[str]) -> Stage:
        tag = plan.settings.tag
        flags = [*self._run_flags(plan.settings.objective), f"--model-tag={tag}", *data]
        settings = SftSettings.from_flags(chat_sft.build_parser().parse(flags))
        values = finetuning.inherit(settings, vars(plan.settings) | {"total_batch_size": plan.batch_size})
        count_micro_batches(values["total_batch_size"], values["device_batch_size"], values["max_seq_len"], self.ranks)
        saved = checkpoint.newest(checkpoint.tag_dir(tag, "sft"))
        if saved:
            base = checkpoint.newest(checkpoint.tag_dir(tag))
            is_same = base and all(
                saved.meta.get(key, now) == now for key, now in finetuning.origin(settings, base).items()
            )
            differences = settings.differences(saved.meta.get("user_config", {}))
            _refuse_other_run(saved, differences if is_same else ["it came from another base model or other data"])
        flops = max(0, settings.num_iterations) * values["total_batch_size"] * plan.flops_per_token
        return Stage(f"Fine-tune {tag} to chat", bool(saved), torchrun(self.ranks, "chat_sft", *flags), flops=flops)


def _refuse_other_run(saved: checkpoint.Checkpoint, differences: list[str]) -> None:
    if differences:
        raise UserError(
            f"{saved.folder} holds another run: {'; '.join(differences)}. "
            "Move that folder away, or set NANOCHAT_BASE_DIR to a new one."
        )
