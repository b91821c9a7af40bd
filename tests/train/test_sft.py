"""Fine-tuning: nanochat's numbers for AR, no leaks for diffusion, and the tasks."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, metrics, random_model, read_json, torchrun, train
from pytest import approx
from safetensors.torch import load_file

from nanochat.calculator import calculate
from nanochat.checkpoint import catalog
from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime
from nanochat.data import conversation, world_chat
from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import Engine
from nanochat.inference.sampling import BLOCK, SamplingParams
from nanochat.inference.scoring import Scoring, Span
from nanochat.model.gpt import IGNORE
from nanochat.objectives.batch import Batch, hidden_states
from nanochat.train import finetuning
from nanochat.train.chat_loader import ChatLoader
from scripts import chat_sft
from tasks import custom, hub, standard

EACH_OBJECTIVE = pytest.mark.parametrize("name", ["ar", "diffusion", "block"])
BYTES = Tokenizer.train([""], 265)
END = BYTES.special["assistant_end"]


def talk(*turns):
    """Anything of the form <<a=b>> in a reply is a call."""
    messages = world_chat.Talk("", turns, False).messages()
    for reply in messages[1::2]:
        reply["content"] = conversation.split_calls(reply["content"])
    return messages


def examples_of(messages, count=600, length=256, validation=False):
    objective = random_model("diffusion", 265).objective
    tokens, loss_mask = conversation.render(BYTES, messages)
    examples = []
    for seed in range(count):
        rng = np.random.default_rng(seed)
        examples += objective.chat_examples(np.array(tokens), np.array(loss_mask, bool), length, rng, validation)
    return examples


def record_batches(model):
    """The list that every batch that the model is trained on is added to."""
    batches = []
    loss = model.loss

    def recording_loss(batch):
        if torch.is_grad_enabled():  # in training, that is
            batches.append(batch)
        return loss(batch)

    model.loss = recording_loss
    return batches


@pytest.fixture
def chat_data(small):
    world_chat.write_files(small / "chat", 400, seed=0)
    return ["--data", str(small / "chat" / "train.jsonl"), "--eval-tokens=1024", "--init-lr-frac=0.2"]


@pytest.mark.parametrize("clamped", [True, False])
def test_ar_follows_nanochat(upstream, base, monkeypatch, clamped):
    """One difference: nanochat's last learning rate is negative, and ours is 0. With theirs, the end matches too.

    Our other mends (steps counted as steps, long conversations cut, one mean over micro-batches) do not touch this run.
    """
    expected, tensors = read_json(upstream / "sft.json"), load_file(upstream / "sft.safetensors")
    if not clamped:
        monkeypatch.setattr(finetuning, "lr_factor", lambda settings, progress: min(1, 2 * (1 - progress)))
    run = chat_sft.prepare([*expected["flags"].split(), "--init-lr-frac=0.8"], CPU)
    conversations = run.stage.loader.conversations
    first = expected["first_conversations"]
    assert len(conversations) == expected["mixture_size"] and [conversations[i] for i in range(len(first))] == first
    assert [group["initial_lr"] for group in run.optimizer.groups] == approx(expected["group_initial_lrs"], rel=1e-9)
    network = run.model.network
    start = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    seen = record_batches(run.model)
    schedules = []
    step = run.optimizer.step
    run.optimizer.step = lambda schedule, **rest: schedules.append(schedule._asdict()) or step(schedule, **rest)
    run.train()

    logged = metrics(base, "d4", "sft")
    assert len(schedules) == len(expected["steps"])
    for i, wanted in enumerate(expected["steps"]):
        assert seen[i].inputs.tolist() == tensors["inputs"][i].tolist()
        assert seen[i].targets.tolist() == tensors["targets"][i].tolist()
        assert [logged[i]["train/loss_step"]] == approx(wanted.pop("micro_losses"), abs=1e-4)
        assert schedules[i] == approx(wanted | {"lr_factor": max(0, wanted["lr_factor"])} if clamped else wanted)
    if not clamped:
        assert logged[-1]["val/bpb"] == approx(expected["val_bpb"], abs=1e-4)
        for key, figures in expected["final"].items():
            assert network.state_dict()[key].norm().item() == approx(figures["norm"], rel=1e-4)
            assert (network.state_dict()[key] - start[key]).norm().item() == approx(figures["change_norm"], rel=3e-3)


def test_the_calculator_follows_nanochat(upstream):
    """Two differences: nanochat refuses "direct" for containing "dir", and drops the commas in strings."""
    expected = {case["expression"]: case["output"] for case in read_json(upstream / "calculator.json")}
    differences = {"'direct'.count('d')": "1", "'Mia,Ben'.count(',')": "1"}
    assert {text: calculate(text) for text in expected} == expected | differences


@EACH_OBJECTIVE
def test_only_the_assistants_tokens_are_scored_or_noised(name):
    objective = random_model(name, 265).objective
    conversations = [talk("UU", "aa<<bb=OO>>cc", "UU", "dd"), talk("U", "e")]
    [batch] = next(ChatLoader(conversations, objective, BYTES, (4, 96), 0, CPU))
    written = {*b"abcde", END, BYTES.special["python_start"], BYTES.special["python_end"]}
    assert set(batch.targets[batch.targets != IGNORE].tolist()) <= written and batch.weights.sum() > 0
    assert (batch.inputs == BYTES.special["user_start"]).sum() > 2 * len(batch.inputs)  # rows hold several
    masked = batch.inputs == 265
    assert masked.any() == (name != "ar") and (batch.weights[~masked] == 0).all() == (name == "diffusion")
    text = bytes(token for token in batch.inputs.flatten().tolist() if token < 256)
    assert text.count(b"O") == 2 * (batch.inputs == BYTES.special["output_start"]).sum()


def test_an_example_is_a_clean_prefix_and_one_response_window():
    messages = talk("first", "aa<<bb=OO>>" + "c" * 40, "second", "dd")
    tokens, loss_mask = conversation.render(BYTES, messages)
    starts = set()
    for example in examples_of(messages):
        start = int(np.flatnonzero(example.targets != IGNORE)[0])
        end = loss_mask.index(0, start) if 0 in loss_mask[start:] else len(tokens)
        window = (tokens[start:end] + [tokens[end - 1]] * 256)[: len(example.inputs) - start]
        assert example.inputs[:start].tolist() == tokens[:start]
        assert all(token in (265, wanted) for token, wanted in zip(example.inputs[start:], window, strict=True))
        scored = example.targets[example.targets != IGNORE].tolist()
        assert scored == window[: end - start + BLOCK]  # the real end token, and one block of padding at most
        starts.add(start)
    assert {i for i in range(1, len(tokens)) if loss_mask[i] and not loss_mask[i - 1]} < starts


def test_the_windows_size_says_nothing_of_the_replys_length():
    def sizes(reply):
        return np.array(
            [len(e.inputs) - np.flatnonzero(e.targets != IGNORE)[0] for e in examples_of(talk("q", reply), 2000)]
        )

    short, long = sizes("a"), sizes("a" * 150)
    assert short.mean() == approx(long.mean(), rel=0.05) and short.max() == long.max() > BLOCK
    assert (short == BLOCK).mean() == approx((long == BLOCK).mean(), abs=0.05)


@torch.no_grad()
def test_examples_in_a_row_cannot_see_each_other():
    model = random_model("diffusion", 265, seq_len=16)  # with windows too
    conversations = [talk("q" * n, "reply") for n in range(1, 9)]
    [batch] = next(ChatLoader(conversations, model.objective, BYTES, (1, 200), 0, CPU))

    def token_losses(batch):
        logits = model.network.logits(hidden_states(model.network, batch))[0]  # (T, V)
        return batch.weights[0] * F.cross_entropy(logits, batch.targets[0], ignore_index=IGNORE, reduction="none")

    together = token_losses(batch)
    groups = batch.segments.groups[0]
    assert len(groups.unique()) > 2
    for group in groups.unique():
        own = groups == group
        alone = token_losses(Batch(batch.inputs[:, own], batch.targets[:, own], batch.weights[:, own], n_tokens=0))
        torch.testing.assert_close(together[own], alone, atol=2e-3, rtol=1e-4)


def test_validation_counts_every_reply_token_once_and_hides_the_length():
    examples = examples_of(talk("q", "a" * 20 + "<<b=O>>c"), count=1, validation=True)
    scored = np.concatenate([example.targets[example.targets != IGNORE] for example in examples])
    assert Counter(scored[scored < 256].tolist()) == {ord("a"): 20, ord("b"): 1, ord("c"): 1}
    for example in examples:
        where = np.flatnonzero(example.targets != IGNORE)
        assert len(example.inputs) == where[0] + BLOCK and (example.inputs[where[-1] + 1 :] == 265).all()
        assert example.weights.sum() == approx(len(where))


@EACH_OBJECTIVE
def test_long_conversations_are_cut_and_useless_ones_skipped(name):
    model = random_model(name, 265)
    objective = model.objective
    useless = talk("q" * 100, "a")
    loader = ChatLoader([talk("q", "a" * 500), useless], objective, BYTES, (2, 32), 0, CPU)
    assert all((next(loader)[0].targets != IGNORE).any(1).all() for _ in range(120))
    with pytest.raises(UserError, match="No training conversation has a reply"):
        ChatLoader([useless], objective, BYTES, (2, 32), 0, CPU)
    # A rank whose own shard is useless gets padding, and does not wait or fail.
    unlucky = ChatLoader([talk("q", "a"), useless], objective, BYTES, (2, 32), 0, Runtime(rank=1, world_size=2))
    for [batch] in [*unlucky.epoch(), next(unlucky)]:
        assert model.loss(batch) == 0 and batch.n_tokens == 0


def test_an_epoch_of_own_data_trains_on_every_conversation(small, tmp_path):
    train("--max-seq-len=64")
    conversations = [talk(f"Who is {'Mia ' * (i % 9)}{i}?", "Ana.") for i in range(47)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations))
    run = chat_sft.prepare(["--data", str(tmp_path / "a.jsonl"), "--val-data", str(tmp_path / "a.jsonl")], CPU)
    seen = record_batches(run.model)
    run.train()
    text = run.tokenizer.decode(torch.cat([batch.inputs for batch in seen]).flatten().tolist())
    assert [text.count(each[0]["content"]) for each in conversations] == [1] * 47
    assert len(run.stage.val_batches) == run.stage.steps
    assert all(line["train/lrm"] > 0 for line in metrics(small, "d2", "sft")[:-1])


def test_a_system_text_gives_the_same_prompt_in_training_and_chat():
    messages = [{"role": "system", "content": "Be brief."}, *talk("q", "<<1+1=2>>two", "again", "ok")]
    as_text = [*messages[:2], {"role": "assistant", "content": "<<1+1=2>>two"}, messages[3]]
    engine = Engine("m", random_model("ar", 265, seq_len=128), BYTES, True)
    request, _ = engine.chat_request(as_text, 8, SamplingParams())
    assert request.prompt == conversation.render(BYTES, messages)[0][:-3]


@EACH_OBJECTIVE
def test_a_run_counts_steps_lowers_bpb_and_can_be_loaded(small, chat_data, name, capsys):
    train(f"--objective={name}", "--max-seq-len=64")
    chat_sft.main([*chat_data, "--num-iterations=20", "--total-batch-size=1024", "--sample-prompts", "Hi"])
    saved = catalog.find(source="sft")
    lines = metrics(small, saved.tag, "sft")
    assert (saved.step, saved.objective) == (20, name) and lines[-1]["val/bpb"] < 0.9 * lines[0]["val/bpb"]
    assert all(0 < line["train/lrm"] <= 1 for line in lines[:-1]) and 0 < saved.meta["supervised_tokens"] < 20 * 1024
    assert "Supervised" in capsys.readouterr().out and Engine.load(saved, CPU).examples == ["Hi"]
    for flags, message in [
        ([], "already holds a run"),
        (["--overwrite", "--device-batch-size=6", "--total-batch-size=1024"], "or --device-batch-size=4"),
    ]:
        with pytest.raises(SystemExit, match=message):
            chat_sft.main([*chat_data, *flags])


@pytest.mark.parametrize("name", ["ar", "diffusion"])  # block draws its noise a batch at a time
def test_token_weights_do_not_depend_on_the_device_batch(small, chat_data, name):
    train(f"--objective={name}", "--max-seq-len=64", "--depth=3")
    results = []
    for size in (1, 4):
        chat_sft.main([*chat_data, "--num-iterations=2", f"--device-batch-size={size}", "--overwrite"])
        results.append(catalog.find(source="sft").load(CPU))
    span = Span(np.arange(20), 10)
    assert results[0].scorer.log_probs([span], Scoring()) == approx(
        results[1].scorer.log_probs([span], Scoring()), abs=1e-3
    )


def test_a_configs_sub_table_applies_by_the_base_models_objective(small):
    train("--objective=diffusion")
    sets = ["--set=chat_sft.seed=1", "--set=chat_sft.diffusion.seed=2", "--set=chat_sft.ar.warmup-ratio=0.5"]
    settings, base = chat_sft.parse(sets)
    assert (base.tag, settings.objective, settings.seed, settings.warmup_ratio) == ("diffusion-d2", "diffusion", 2, 0)
    settings, _ = chat_sft.parse([*sets, "--seed=3"])
    assert settings.seed == 3


def test_an_epoch_under_two_ranks_from_one_ranks_optimizer(small, chat_data):
    train("--objective=diffusion", "--max-seq-len=64")
    out = torchrun(2, "-m", "scripts.chat_sft", "--", *chat_data, "--total-batch-size=1024").stdout
    factors = [line["train/lrm"] for line in metrics(small, "diffusion-d2", "sft")[:-1]]
    assert (
        "on 2 x cpu" in out and factors == sorted(factors, reverse=True) and factors[0] == 1 and 0 < factors[-1] < 0.1
    )


def test_own_conversations_are_split_by_question(tmp_path):
    lines = [json.dumps({"Messages": talk(f"q{i % 50}", f"a{i}")}) for i in range(200)]
    (tmp_path / "a.jsonl").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    splits = custom.sft_mixtures([str(tmp_path / "a.jsonl")], None)
    train_questions, val_questions = ({split[i][0]["content"] for i in range(len(split))} for split in splits)
    assert sum(map(len, splits)) == 200 and len(val_questions) == 2 and not train_questions & val_questions


def test_every_task_makes_nanochats_conversations(upstream):
    expected = read_json(upstream / "tasks.json")
    assert expected.keys() == standard.TASKS.keys()
    for name, conversations in expected.items():
        task = standard.ChatSet(name, "test", limit=150)
        assert [task[i] for i in range(len(conversations))] == conversations
        for messages in (task[i] for i in range(len(task))):
            assert sum(conversation.render(BYTES, messages, None)[1]) > 1
            if "ARC" in name or name == "MMLU":
                assert f"={messages[1]['content']}\n" in messages[0]["content"]


def test_a_task_is_fetched_once_into_nanochats_layout(base, tmp_path, monkeypatch):
    import datasets

    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "q", "answer": "2*3=<<2*3=6>>6\n#### 6"}))
    asked = []

    def local(repository, config, split, streaming):
        asked.append((repository, config, split))
        return datasets.Dataset.from_json(str(tmp_path / "rows.jsonl"), cache_dir=str(tmp_path)).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", local)
    assert len(hub.read_table("openai/gsm8k", "main", "train")) == 1
    parts = [(part["type"], part["text"]) for part in standard.ChatSet("GSM8K", "train")[0][1]["content"]]
    assert parts == [("text", "2*3="), ("python", "2*3"), ("python_output", "6"), ("text", "6\n#### 6")]
    assert asked == [("openai/gsm8k", "main", "train")]
    assert read_json(base / "task_data/openai--gsm8k/main/train/manifest.json") == ["00000.parquet"]
