"""The speedrun's stages after the table: fine-tuning, RL, and what measures them."""

import argparse
from collections.abc import Callable

from nanochat.data import world_chat
from nanochat.errors import UserError
from nanochat.files import base_dir
from nanochat.objectives import OBJECTIVES
from nanochat.train import checkpoint, finetuning
from nanochat.train.plan import Plan, count_micro_batches
from nanochat.train.settings import RlSettings, SftSettings
from scripts import chat_eval, chat_rl, chat_sft
from scripts.stages import Stage, python, refuse_other_run, torchrun
from tasks import custom

WORLD_SEED = 0
WAYS = ("default", "steps=2", "order=left-to-right", "mode=causal")


class ChatStages:
    def __init__(self, args: argparse.Namespace, ranks: int, generated: bool, run_flags: Callable[[str], list[str]]):
        self.args, self.ranks, self.run_flags = args, ranks, run_flags
        self.generated, self.folder = generated and not args.chat_data, base_dir() / "demo_chat"

    def _files(self, train: str, val: str) -> list[str]:
        return ["--data", str(self.folder / train), "--val-data", str(self.folder / val)] if self.generated else []

    def stages(self, plans: list[Plan]) -> list[Stage]:
        args, tags, stages = self.args, [plan.settings.tag for plan in plans], []
        if args.chat_data:
            custom.sft_mixtures(args.chat_data, None)
        if self.generated:
            count = args.world_documents // 4
            stages.append(
                Stage(
                    f"Generate {count} conversations",
                    False,
                    action=lambda: world_chat.write_files(self.folder, count, WORLD_SEED),
                )
            )
        stages += map(self._fine_tuning, plans)
        if self.generated:
            quiz = [*tags, "-i", "sft", "--questions", str(self.folder / "test.jsonl"), "--ways", *WAYS]
            stages.append(Stage("Ask the chat models held-out questions", False, python("decode_eval", *quiz)))
        if args.rl or not (self.generated or args.chat_data):  # a run on the user's own data downloads nothing
            stages += [stage for plan in plans for stage in self._exams(plan, "sft")]
        for plan in plans if args.rl else ():
            stages += [self._reinforcement(plan), *self._exams(plan, "rl")]
        return stages

    def _stage(
        self, title: str, source: str, settings: SftSettings | RlSettings, flags: list[str], flops: float
    ) -> Stage:
        tag = settings.model_tag or ""
        if saved := checkpoint.newest(checkpoint.tag_dir(tag, source)):
            parent = checkpoint.newest(checkpoint.tag_dir(tag, "sft" if source == "rl" else "base"))
            if not parent:
                raise UserError(f"{saved.folder} was made from a model that is gone. Move that folder away.")
            changes = finetuning.origin_changes(saved, finetuning.origin(parent, settings.data, settings.val_data))
            refuse_other_run(saved, changes or settings.differences(saved.meta.get("user_config", {})))
        done = bool(saved and saved.meta.get("finished", True))
        return Stage(title, done, torchrun(self.ranks, f"chat_{source}", *flags, "--resume"), flops=flops)

    def _fine_tuning(self, plan: Plan) -> Stage:
        data = ["--data", *self.args.chat_data] if self.args.chat_data else self._files("train.jsonl", "val.jsonl")
        flags = [*self.run_flags(plan.settings.objective), f"--model-tag={plan.settings.tag}", *data]
        settings = SftSettings.from_flags(chat_sft.build_parser().parse(flags))
        values = finetuning.inherit(settings, vars(plan.settings) | {"total_batch_size": plan.batch_size})
        count_micro_batches(values["total_batch_size"], values["device_batch_size"], values["max_seq_len"], self.ranks)
        flops = max(0, settings.num_iterations) * values["total_batch_size"] * plan.flops / plan.tokens
        return self._stage(f"Fine-tune {plan.settings.tag} to chat", "sft", settings, flags, flops)

    def _reinforcement(self, plan: Plan) -> Stage:
        flags = [*self.run_flags(plan.settings.objective), f"--model-tag={plan.settings.tag}"]
        flags += self._files("sums_train.jsonl", "sums_tuning.jsonl") + ["--no-calculator"] * self.generated
        settings = RlSettings.from_flags(chat_rl.build_parser().parse(flags))
        return self._stage(f"Train {plan.settings.tag} by RL", "rl", settings, flags, 0)

    def _exams(self, plan: Plan, source: str) -> list[Stage]:
        """Around RL, also in the way that RL samples, where the default is another."""
        flags = [f"--config={self.args.config}", "-i", source, "-g", plan.settings.tag]
        flags += ["--data", str(self.folder / "sums_test.jsonl"), "--no-calculator"] if self.generated else []
        chat_eval.build_parser().parse(flags)
        kind = OBJECTIVES[plan.settings.objective]
        exact = [f"--{key}={value}" for key, value in kind.exact_decoding.items() if self.args.rl and not kind.causal]
        ways = [[], exact] if exact else [[]]
        return [
            Stage(f"Evaluate {source}/{plan.settings.tag}", False, torchrun(self.ranks, "chat_eval", *flags, *way))
            for way in ways
        ]
