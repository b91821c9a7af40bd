"""What is measured on the files of release bf1b882, by that release to record it and by today's code to check it.

Only documented interfaces may be used here: a command's `main(argv)`, the files that it writes, and `nanochat.load`.
Each case runs with the working directory and NANOCHAT_BASE_DIR set to a fresh copy of the release's base directory.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

import nanochat
from scripts import base_eval, base_train, chat_eval, chat_rl, chat_sft, export, generate

FIXTURES = Path(__file__).resolve().parent / "fixtures" / "release_bf1b882"

OBJECTIVE_FLAGS = {
    "ar": ["--objective=ar"],
    "diffusion": ["--objective=diffusion"],
    "best": ["--objective=diffusion", "--recipe=best"],
    "block": ["--objective=block"],
}
CHAT_TAGS = ["ar", "diffusion", "block"]
UNFINISHED = ["ar", "best"]
SAVED_STEP = 24  # of an unfinished run
UNFINISHED_STEPS = 30

# The short window is 128 tokens, so the context must be longer for it to matter.
PRETRAINING = [
    *("--depth=3", "--aspect-ratio=8", "--head-dim=12", "--max-seq-len=160", "--window-pattern=SSL"),
    *("--device-batch-size=2", "--total-batch-size=640", "--warmup-steps=4"),
    *("--embedding-lr=1.2", "--unembedding-lr=0.1", "--matrix-lr=0.3"),
    *("--eval-every=1000", "--eval-tokens=640", "--core-metric-every=-1", "--sample-every=-1"),
]
FINE_TUNING = ["--data=chat/train.jsonl", "--val-data=chat/val.jsonl", "--eval-tokens=640", "--init-lr-frac=0.03"]

ORDERS = ["ancestral", "left-to-right", "confidence", "threshold", "entropy"]
ORDER_FLAGS = [
    *(f"--order={order}" for order in ORDERS),
    *(f"--order={order} --steps=3" for order in ORDERS),
    "--order=ancestral --refine=0.3",
]
PLAIN_FLAGS = ["", "--temperature=0", "--temperature=1.3 --top-k=0 --seed=7"]
MODE_FLAGS = ["--mode=causal", "--mode=diffusion", "--mode=speculative"]
DIFFUSION_FLAGS = [*PLAIN_FLAGS, *ORDER_FLAGS, "--block=6", "--length=6", "--suffix=. --suffix=? --length=2,3"]
DECODING_FLAGS = {
    "ar": PLAIN_FLAGS,
    "diffusion": DIFFUSION_FLAGS,
    "best": DIFFUSION_FLAGS,
    "block": [*PLAIN_FLAGS, *MODE_FLAGS, *ORDER_FLAGS],
}
LONG_TEXT = "One day Ben went to the park and found a key. Mia lives in Oslo. 3 plus 4 is 7. " * 4  # past the windows
TWO_TURNS = [
    {"role": "user", "content": "Who has a fox?"},
    {"role": "assistant", "content": "Ana has a fox."},
    {"role": "user", "content": "Tell me about Mia."},
]

STEP_KEYS = [
    *("step", "train/loss", "train/loss_step", "train/lrm", "train/epoch", "total_training_flops", "val/bpb"),
    *("supervised_tokens", "reward", "sequence_length", "pass@1", "pass@4"),
]
BPB_KEYS = ["train", "val", "is_bound", "chain", "chain_standard_error", "chain_4", "unigram", "causal_share"]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def pick(record, keys):
    return {key: record[key] for key in keys if key in record}


def run(command, *flags):
    command.main([*flags, "--device-type=cpu"])


def run_for_json(command, *flags):
    run(command, *flags, "--json=out.json")
    return read_json("out.json")


def logged_steps(folder):
    lines = Path(folder, "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [pick(json.loads(line), STEP_KEYS) for line in lines]


def streams(report):
    """A block model's report holds a second one, of its causal stream."""
    if "causal" in report:
        return {"denoiser": report, "causal": report["causal"]}
    return {"model": report}


def log_probs(name):
    model = nanochat.load(name, device_type="cpu")
    return [
        model.score("Ben has a cat."),
        model.score(" Oslo.", context="Mia lives in"),
        model.score("Who has a fox?", context=LONG_TEXT),
    ]


def bits_per_byte(tag):
    sizes = ["--split-tokens=1280", "--device-batch-size=4", "--chain-positions=32"]
    report = run_for_json(base_eval, f"--model-tag={tag}", "--eval=bpb", *sizes)
    return {name: pick(stream["bpb"], BPB_KEYS) for name, stream in streams(report).items()}


def task_scores(tag, scoring, flags=("--all-losses",)):
    """bf1b882 always scored every option to its end, and is given no flag for it."""
    method = [f"--scoring={scoring}", "--draws=4", *flags]
    report = run_for_json(base_eval, f"--model-tag={tag}", "--eval=core", "--eval-bundle=bundle", *method)
    scores = {}
    for name, stream in streams(report).items():
        scores[name] = {"score": stream["core"]["score"], "tasks": {}}
        for label, task in stream["core"]["tasks"].items():
            items = [pick(item, ["line", "correct", "mean_losses"]) for item in read_json(task["items_file"])["value"]]
            scores[name]["tasks"][label] = pick(task, ["accuracy", "centered", "n"]) | {"items": items}
    return scores


def samples(source, tag):
    prompt = "One day Ben" if source == "base" else "Tell me about Mia."
    common = [f"--source={source}", f"--model-tag={tag}", f"--prompt={prompt}", "--max-tokens=20"]
    results = {}
    for flags in DECODING_FLAGS[tag]:
        written = run_for_json(generate, *common, *flags.split())
        results[flags] = pick(written, ["text", "token_ids", "forward_passes", "finish_reason"])
    return results


def python_texts(tag):
    model = nanochat.load(tag, device_type="cpu")
    texts = {
        "generate": model.generate("Mia lives in", max_tokens=12, seed=42),
        "top_p": model.generate("Mia lives in", max_tokens=12, temperature=1.5, top_p=0.8, seed=3),
        "stop": model.generate("One day", max_tokens=16, stop=" the", temperature=0),
        "long prompt": model.generate(LONG_TEXT[:230], max_tokens=8, seed=1),
    }
    if tag in ("diffusion", "best"):
        texts["infill"] = model.infill("Ben has", " and", length=3, seed=42)
    return texts


def python_chat(name):
    model = nanochat.load(name, device_type="cpu")
    return {
        "question": model.chat("Who has a fox?", max_tokens=16, seed=42),
        "calculator": model.chat("What is 47 times 23?", max_tokens=24, temperature=0),
        "second turn": "".join(model.stream(TWO_TURNS, max_tokens=16, seed=5)),
        "log_probs": log_probs(name),
    }


def chat_scores(tag):
    flags = [f"--data=chat/rl_{tag}.jsonl", "--max-new-tokens=5", "--temperature=0.5", "--num-samples=2"]
    report = run_for_json(chat_eval, f"--model-tag={tag}", *flags)
    return [pick(task, ["accuracy", "n", "forward_passes"]) for task in report["tasks"].values()]


def new_export():
    export.main(["--source=sft", "--model-tag=diffusion", "--out=again"])
    return {
        "config": read_json("again/config.json"),
        "same tokenizer": read_json("again/nanochat_tokenizer.json") == read_json("export/nanochat_tokenizer.json"),
        "norms": {name: tensor.norm().item() for name, tensor in load_file("again/model.safetensors").items()},
    }


def unfinished_flags(name):
    length = f"--num-iterations={UNFINISHED_STEPS}"
    return [*PRETRAINING, *OBJECTIVE_FLAGS[name], f"--model-tag=unfinished-{name}", length]


def resume_and_fine_tune(name):
    """The only fine-tuning here that starts from the base model's optimizer state."""
    tag = f"unfinished-{name}"
    run(base_train, *unfinished_flags(name), "--resume")
    run_sft(tag, "--num-iterations=3")
    return {
        "resumed": logged_steps(f"base_checkpoints/{tag}")[SAVED_STEP:],
        "fine-tuned": logged_steps(f"chatsft_checkpoints/{tag}"),
    }


def pretrain(name, *flags):
    if hasattr(base_train.Settings, "short_share"):  # bf1b882 had no short rows, and no flag for them
        flags = (*flags, "--short-share=0")
        if name == "block":  # nor these two
            flags = (*flags, "--no-draft-head", "--fim-share=0")
    run(base_train, *PRETRAINING, *OBJECTIVE_FLAGS[name], "--model-tag=new", "--num-iterations=5", *flags)
    return {"steps": logged_steps("base_checkpoints/new")}


def run_sft(tag, *flags):
    if hasattr(chat_sft.SftSettings, "left_to_right_share"):  # bf1b882 had only windows, and no flag for that
        flags = (*flags, "--left-to-right-share=0")
    run(chat_sft, f"--model-tag={tag}", *FINE_TUNING, *flags)


def fine_tune(tag):
    run_sft(tag, "--num-iterations=4", "--overwrite")
    return logged_steps(f"chatsft_checkpoints/{tag}")


def reinforce(tag):
    questions = [f"--data=chat/rl_{tag}.jsonl", f"--val-data=chat/rl_{tag}.jsonl", "--examples-per-step=2"]
    temperature = 0.3 if tag == "diffusion" else 0.7  # so that every step has right and wrong replies
    rollouts = ["--num-samples=4", "--max-new-tokens=5", f"--temperature={temperature}", "--top-k=8", "--positions=3"]
    run(chat_rl, f"--model-tag={tag}", *questions, *rollouts, "--eval-examples=2")
    return {"steps": logged_steps(f"chatrl_checkpoints/{tag}"), "log_probs": log_probs(f"rl/{tag}")}


def list_cases() -> dict[str, Callable]:
    cases = {}
    for tag in OBJECTIVE_FLAGS:
        cases[f"log_probs/{tag}"] = partial(log_probs, tag)
        cases[f"bpb/{tag}"] = partial(bits_per_byte, tag)
        cases[f"tasks/{tag}/chain"] = partial(task_scores, tag, "chain")
        if tag != "ar":
            cases[f"tasks/{tag}/bound"] = partial(task_scores, tag, "bound")
        cases[f"samples/{tag}"] = partial(samples, "base", tag)
        cases[f"python/{tag}"] = partial(python_texts, tag)
        cases[f"pretraining/{tag}"] = partial(pretrain, tag)
    for name in ("best", "block"):
        cases[f"init_from/{name}"] = partial(pretrain, name, "--init-from=ar")
    for name in UNFINISHED:
        cases[f"resume/{name}"] = partial(resume_and_fine_tune, name)
    for tag in CHAT_TAGS:
        cases[f"sft/{tag}"] = partial(fine_tune, tag)
        cases[f"chat_samples/{tag}"] = partial(samples, "sft", tag)
        cases[f"chat/{tag}"] = partial(python_chat, f"sft/{tag}")
        cases[f"chat_eval/{tag}"] = partial(chat_scores, tag)
        cases[f"rl/{tag}"] = partial(reinforce, tag)
    cases["export/read"] = partial(python_chat, "./export")
    cases["export/write"] = new_export
    return cases


CASES = list_cases()
