"""The stages of a speedrun. All flags and files are checked here, before the first stage starts."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from nanochat import dataset, units
from nanochat.data import importer, readers, shards, world, world_tasks
from nanochat.data.tokenizer import Tokenizer, tokenizer_path
from nanochat.errors import UserError
from nanochat.evals import bundle
from nanochat.files import base_dir, json_digest
from nanochat.objectives import OBJECTIVES
from nanochat.runtime import check_gpu_count
from nanochat.train import checkpoint
from nanochat.train.plan import Plan, make_plan
from nanochat.train.settings import Settings
from scripts import base_train, compare, data_import, tok_train
from scripts.__main__ import module_name

TOKENIZER_SHARDS = 8  # what nanochat's speedrun trains its tokenizer on
WORLD_SEED = 0


@dataclass
class Stage:
    title: str
    done: bool
    argv: list[str] | None = None  # a command, as the user could type it
    action: Callable[[], object] | None = None  # or a call
    flops: float = 0

    def run(self) -> None:
        if self.action:
            self.action()
        elif self.argv and (status := _launch(self.argv)):
            raise UserError(
                f"Stopped at: {self.title} (exit status {status}). The cause is above. "
                "Mend it and run the same command again: finished stages are skipped."
            )


def _launch(argv: list[str]) -> int:
    # With this interpreter and this copy of the code, whatever `scripts` folder the current directory has.
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}
    launcher = []
    if argv[0] == "torchrun":
        launcher = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        ranks = int(argv[argv.index("--nproc-per-node") + 1])
        env.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    with subprocess.Popen([sys.executable, *launcher, *argv[1:]], env=env) as process:
        return process.wait()


def _python(name: str, *flags: str) -> list[str]:
    return ["python", "-m", module_name(name), *flags]


class Pipeline:
    def __init__(self, args: argparse.Namespace):
        self.args = args
        self.config = f"--config={args.config}"
        self.generated = bool(args.world_documents) and not args.data
        self.bundle_path = args.eval_bundle or (str(base_dir() / "demo_bundle") if self.generated else None)
        # What base_train and compare both take.
        self.flags = [self.config]
        self.flags += [f"--eval-bundle={self.bundle_path}"] if self.bundle_path else []
        self.flags += [f"--device-batch-size={args.device_batch_size}"] if args.device_batch_size else []

        self.tokenizer = Tokenizer.load() if tokenizer_path().exists() else None
        wanted = tok_train.build_parser().parse([self.config]).vocab_size
        self.vocab_size = self.tokenizer.vocab_size if self.tokenizer else wanted
        plans = [self._plan(objective) for objective in args.objectives]
        if len({plan.settings.tag for plan in plans}) < len(plans):
            raise UserError(f"{args.config} gives two objectives one model-tag. Move it to [base_train.OBJECTIVE].")
        self.ranks = self._choose_ranks(plans)

        first_data, *more_data = self._data()
        tokenizer = Stage(
            f"Train the tokenizer: {self.vocab_size} tokens", bool(self.tokenizer), _python("tok_train", self.config)
        )
        tags = [plan.settings.tag for plan in plans]
        evaluation = compare.build_parser().parse(tags + self.flags)
        table = Stage("Compare the models, reusing saved results", False, self._torchrun("compare", *tags, *self.flags))
        self.stages = [self._tasks(evaluation), first_data, tokenizer, *more_data, *map(self._training, plans), table]

    def _train_flags(self, objective: str) -> list[str]:
        flags = [*self.flags, f"--objective={objective}"]
        if (run := os.environ.get("WANDB_RUN", "dummy")) != "dummy":
            flags.append(f"--run-name={run}-{objective}")
        return flags

    def _plan(self, objective: str) -> Plan:
        settings = Settings.from_flags(base_train.build_parser().parse(self._train_flags(objective)))
        return make_plan(settings, self.vocab_size)

    def _choose_ranks(self, plans: list[Plan]) -> int:
        gpus = torch.cuda.device_count() if plans[0].settings.device_type in ("", "cuda") else 0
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

    def _torchrun(self, name: str, *flags: str) -> list[str]:
        return ["torchrun", "--standalone", "--nproc-per-node", str(self.ranks), "-m", module_name(name), "--", *flags]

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
            return [Stage(f"Import {len(files)} file(s)", done, _python("data_import", *flags))]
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
                _python("dataset", self.config, f"--num-files={n}"),
            )
            for n in counts
        ]

    def _training(self, plan: Plan) -> Stage:
        settings = plan.settings
        flags = self._train_flags(settings.objective)
        saved = checkpoint.newest(checkpoint.tag_dir(settings.tag))
        if saved:
            if differences := settings.differences(saved.meta.get("user_config", {})):
                raise UserError(
                    f"{saved.folder} holds another run: {'; '.join(differences)}. "
                    "Move that folder away, or set NANOCHAT_BASE_DIR to a new one."
                )
            saved.check(self.tokenizer or Tokenizer.load())
            flags.append(f"--resume-from-step={saved.step}")
        title = (
            f"Pretrain {settings.tag}, {OBJECTIVES[settings.objective].recipe}: "
            f"{plan.steps} steps, {units.count(plan.tokens)} tokens, {plan.flops:.1e} FLOPs"
        )
        return Stage(
            title, bool(saved and saved.step == plan.steps), self._torchrun("base_train", *flags), flops=plan.flops
        )
