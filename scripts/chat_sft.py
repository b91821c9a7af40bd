"""Fine-tune a base or chat model on conversations, under the objective that it was pretrained with.

torchrun --standalone --nproc-per-node=8 -m scripts.chat_sft -- --model-tag=diffusion-d24
python -m scripts.chat_sft --objective=diffusion --data mine.jsonl
python -m scripts.chat_sft --model-tag=sft/diffusion-d24 --data mine.jsonl --out-tag=mine
"""

from functools import partial
from pathlib import Path

from nanochat.checkpoint import catalog
from nanochat.checkpoint.checkpoint import Checkpoint, newest, root_dir, saved_steps, tag_dir
from nanochat.checkpoint.export import Export
from nanochat.common.errors import UserError, command
from nanochat.common.flags import Parser
from nanochat.common.runtime import Runtime, start_runtime
from nanochat.data.conversation import Conversations
from nanochat.engine import Engine
from nanochat.evals import chat, chat_evaluation
from nanochat.train.chat_settings import SftSettings
from nanochat.train.finetuning import ChatCore, FineTuning, out_tag, require
from nanochat.train.loop import Trainer
from nanochat.train.metrics import Evaluations
from tasks import custom, custom_version_1, graded, standard


def build_parser() -> Parser:
    parser = Parser("chat_sft", __doc__)
    SftSettings.add_flags(parser)
    return parser


def parse(argv: list[str] | None) -> tuple[SftSettings, Checkpoint]:
    """The settings and the model to start from. A config's sub-table applies by its objective, typed or not."""
    parser = build_parser()
    args = parser.parse(argv)
    base = catalog.find(args.model_tag, args.model_step, args.objective)
    return SftSettings.from_flags(parser.parse(argv, objective=base.objective)), base


def chat_parent(child: Checkpoint) -> Checkpoint | None:
    """The SFT or RL checkpoint that this model was made from, if it is still here, whatever its tag."""
    if isinstance(child, Export):  # it stands alone
        return None
    if "base_sha256" not in child.meta:  # nanochat's RL models are known only by the tag that they keep
        return newest(tag_dir(child.tag, "sft")) if child.source == "rl" else None
    step = child.meta["user_config"]["model_step"]
    folders = [folder for source in ("sft", "rl") for folder in root_dir(source).glob("*") if folder != child.folder]
    candidates = [Checkpoint(folder, step) for folder in folders if step in saved_steps(folder)]
    return next((each for each in candidates if each.digest == child.meta["base_sha256"]), None)


def rests_on(model: Checkpoint, folder: Path) -> bool:
    """Whether the model is in this folder, or was made from one that is, in any number of stages."""
    seen = []  # a run that changed nothing has its parent's digest, which could lead in a circle
    ancestor: Checkpoint | None = model
    while ancestor and ancestor not in seen:
        if folder.samefile(ancestor.folder):
            return True
        seen.append(ancestor)
        ancestor = chat_parent(ancestor)
    return False


def check_out_tag(tag: str, parent: Checkpoint) -> None:
    """Not even --overwrite may replace the model that a run starts from, or an SFT model behind that one."""
    folder = tag_dir(tag, "sft")
    if folder.exists() and rests_on(parent, folder):
        raise UserError(
            f"This run starts from {parent.name}, and would be saved over sft/{tag}, which it rests on. "
            f"Give it a tag of its own, such as --out-tag={tag}-2."
        )


def check(settings: SftSettings, base: Checkpoint) -> None:
    """Before anything is downloaded or loaded."""
    check_out_tag(out_tag(settings, base), base)
    if settings.val_data and not settings.data:
        raise UserError("--val-data goes with --data. Give both, or neither.")
    require(base, "fine-tuning")
    if settings.chatcore_interval > 0:
        require(base, "scoring", "decoding")
    if settings.sample_prompts:
        require(base, "decoding")


def load_chatcore(settings: SftSettings, runtime: Runtime) -> ChatCore:
    """Fetches the tasks at once, so that no run fails for want of them later."""
    tasks = []
    for name in chat_evaluation.without_unsafe(chat.CHATCORE, settings.allow_unsafe_code, runtime):
        limit = settings.chatcore_max_cat if name in chat.CHOICE_TASKS else settings.chatcore_max_sample
        tasks.append(graded.standard(name, limit if limit > 0 else None))

    def measure(engine: Engine) -> Evaluations:
        greedy = chat.DecodingConfig(engine.sampling(temperature=0))
        summaries = {}
        for task in tasks:
            summaries[task.name] = chat.summarize(task, chat.take(engine, task, greedy, runtime), engine.context)
        evaluations: Evaluations = {f"chatcore/{name}": summary["accuracy"] for name, summary in summaries.items()}
        evaluations["chatcore_cat"] = chat.chatcore(summaries, chat.CHOICE_TASKS)
        chatcore = chat.chatcore(summaries)
        if chatcore is not None:  # there is none without HumanEval
            evaluations["chatcore_metric"] = chatcore
        return evaluations

    return measure


def read_conversations(settings: SftSettings, runtime: Runtime, version: int) -> tuple[Conversations, Conversations]:
    """For training and for validation. `version` is that of the reader under which the run began."""
    if not settings.data:
        return standard.sft_mixtures(settings.mmlu_epochs, settings.gsm8k_epochs)
    if version == 1:
        return custom_version_1.sft_mixtures(settings.data, settings.val_data)
    train, val = custom.sft_mixtures(settings.data, settings.val_data)
    for note in train.notes + val.notes:
        runtime.print(note)
    return train, val


def prepare(argv: list[str] | None, runtime: Runtime) -> Trainer:
    settings, base = parse(argv)
    check(settings, base)
    chatcore = load_chatcore(settings, runtime) if settings.chatcore_interval > 0 else None
    read = partial(read_conversations, settings, runtime)
    return Trainer(FineTuning(settings, base, read, runtime, chatcore))


@command
def main(argv: list[str] | None) -> None:
    device_type = build_parser().parse(argv).device_type
    with start_runtime(device_type) as runtime:
        prepare(argv, runtime).train()


if __name__ == "__main__":
    main()
