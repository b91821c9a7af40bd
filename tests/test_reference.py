"""Against the outputs of nanochat 92d63d4, within the tolerances in fixtures/nanochat_92d63d4/README.md."""

import hashlib
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import torch
from helpers import CPU, metrics, read_json, settings_of
from pytest import approx
from safetensors.torch import load_file

from nanochat.checkpoint import catalog
from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime
from nanochat.data import conversation
from nanochat.data.loader import Loader, Position
from nanochat.data.tokenizer import SPLIT_PATTERN, Tokenizer
from nanochat.evals import core, samples
from nanochat.evals.bundle import open_bundle
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.scoring import Scoring
from nanochat.inference.sequence import GenerationRequest
from nanochat.model.gpt import GPT, IGNORE, head_losses
from nanochat.objectives.batch import hidden_states
from nanochat.train.loop import Trainer
from nanochat.train.optimizer import parameter_groups
from nanochat.train.plan import make_plan
from nanochat.train.pretraining import Pretraining
from scripts import base_eval, tok_train


def load_d4(runtime=CPU):
    return catalog.find("d4").load(runtime)


@torch.no_grad()
def token_losses(model, rows):
    """(B, T), by the path that training takes through the network."""
    batch = model.objective.training_batch(rows, None)
    hidden = hidden_states(model.network, batch)
    return head_losses(model.network, hidden.flatten(0, 1), batch.targets.flatten()).view_as(batch.targets)


def test_tokenizer(upstream):
    expected, tokenizer = read_json(upstream / "tokenizer.json"), Tokenizer.load()
    assert (tokenizer.vocab_size, SPLIT_PATTERN) == (expected["vocab_size"], expected["pattern"])
    assert {f"<|{name}|>": token for name, token in tokenizer.special.items()} == expected["special_ids"]
    for case in expected["encode"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
    for case in expected["decode"]:
        assert tokenizer.decode(case["ids"]) == case["text"]
    for case in expected["conversations"]:
        assert conversation.render(tokenizer, case["messages"]) == (case["ids"], case["mask"])
        if "completion_prompt" in case:
            prompt = conversation.reply_prompt(tokenizer, case["messages"][:-1])
            # nanochat keeps only the first 2048 tokens, losing the question's end. We keep it.
            assert prompt[:-1][:2048] + prompt[-1:] == case["completion_prompt"]
            assert prompt[-2] == tokenizer.special["user_end"]
    for messages in expected["rejected_conversations"].values():
        with pytest.raises(UserError):
            conversation.render(tokenizer, messages)


def test_tok_train_gives_the_same_tokenizer(upstream, base):
    digest, token_bytes = Tokenizer.load().digest, torch.load(base / "tokenizer" / "token_bytes.pt")
    (base / "tokenizer" / "tokenizer.pkl").unlink()
    tok_train.main(["--vocab-size=500"])
    tokens = Tokenizer.load().encoding.decode_tokens_bytes(range(491))
    assert [token.hex() for token in tokens] == read_json(upstream / "tokenizer.json")["token_hex"]
    assert Tokenizer.load().digest == digest
    torch.testing.assert_close(torch.load(base / "tokenizer" / "token_bytes.pt"), token_bytes)


def test_loader(upstream):
    batches = load_file(upstream / "loader.safetensors")
    for name, case in read_json(upstream / "loader.json").items():
        after = case["resume_from"] and Position(**case["resume_from"])
        loader = Loader(Tokenizer.load(), case["split"], 4, 512, case["rank"], case["world_size"], after)
        running, digest = {point["batches"]: point for point in case["running"]}, hashlib.sha256()
        for i in range(max(running, default=4)):
            rows = next(loader)
            digest.update(rows.numpy().astype("<i4").tobytes())
            if i < 4:
                assert rows.tolist() == batches[name][i].tolist() and asdict(loader.position) == case["states"][i]
            point = running.get(i + 1)
            if point:
                assert (digest.hexdigest(), asdict(loader.position)) == (point["sha256"], point["state"])


def test_forward_and_backward(upstream):
    tensors, expected = load_file(upstream / "forward.safetensors"), read_json(upstream / "forward.json")
    model = load_d4()
    network = model.network
    rows = tensors["rows"].long()
    assert network.config.windows == expected["windows"]
    assert network.config.flops_per_token() == expected["flops_per_token"]
    metadata = network.attention_metadata(512, causal=True)
    ours = {
        "logits": network.logits(network.hidden(rows[:, :-1], metadata))[:, tensors["positions"].long()],
        "token_loss": token_losses(model, rows),
        "long_token_loss": token_losses(model, tensors["long_row"].long()),
    }
    for name, tensor in ours.items():
        torch.testing.assert_close(tensor, tensors[name], atol=5e-5, rtol=0)

    batch = model.objective.training_batch(rows, None)
    loss = model.loss(batch) / batch.n_tokens
    loss.backward()
    assert loss.item() == approx(expected["loss"], abs=1e-5)
    norms = {name: parameter.grad.norm().item() for name, parameter in network.named_parameters()}
    assert norms == approx(expected["gradient_norms"], rel=1e-4)

    targets = rows[:, 1:].clone()
    targets[:, ::3] = IGNORE
    loss = model.loss(batch._replace(targets=targets)) / (targets != IGNORE).sum()
    assert loss.item() == approx(expected["loss_every_third_target_ignored"], abs=1e-5)


def test_forward_in_bf16(upstream):
    tensors = load_file(upstream / "forward.safetensors")
    network = load_d4(Runtime(dtype=torch.bfloat16)).network
    rows = tensors["rows"].long()
    with torch.no_grad():
        logits = network.logits(network.hidden(rows[:, :-1], network.attention_metadata(512, causal=True)))
    torch.testing.assert_close(logits[:, tensors["positions"].long()], tensors["logits"], atol=0.25, rtol=0)
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), rows[:, 1:]).item()
    assert loss == approx(read_json(upstream / "forward.json")["loss"], abs=5e-3)


def test_greedy_tokens_and_bpb(upstream, tmp_path):
    expected = read_json(upstream / "forward.json")
    model = load_d4()
    assert [case["prompt"] for case in expected["greedy"][:7]] == samples.PROMPTS
    requests = [GenerationRequest(case["prompt_ids"], 32, SamplingParams(temperature=0)) for case in expected["greedy"]]
    assert [update.tokens for update in model.generate(requests)] == [case["ids"] for case in expected["greedy"]]
    flags = ["--eval=bpb", "--device-batch-size=4", "--split-tokens=65536", "--chain-positions=256"]
    base_eval.main([*flags, f"--json={tmp_path / 'out.json'}"])
    bpb = read_json(tmp_path / "out.json")["bpb"]
    assert {split: bpb[split] for split in ("train", "val")} == approx(expected["bpb"], abs=1e-5)
    assert abs(bpb["chain"] - bpb["val"]) < 3 * bpb["chain_standard_error"] < 0.3


@pytest.mark.parametrize("name", ["fresh_optimizer", "resumed", "from_scratch"])
def test_training(upstream, base, name):
    expected, slices = read_json(upstream / "train.json")[name], load_file(upstream / "train.safetensors")
    extra = [] if name == "resumed" else ["--model-tag=new", "--save-every=1"]
    run = Trainer(Pretraining(settings_of(*expected["flags"].split(), *extra), CPU))
    network = run.model.network
    if name == "fresh_optimizer":
        network.load_state_dict(load_d4().network.state_dict())
    start = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    for key, figures in expected.get("initial", {}).items():
        ours = {"norm": start[key].double().norm().item(), "sum": start[key].double().sum().item()}
        assert ours == approx(figures, rel=1e-6)
    micro_losses = []
    summed_loss = run.model.loss

    def recording_loss(batch):
        loss = summed_loss(batch)
        micro_losses.append(loss.item() / batch.n_tokens)
        return loss

    run.model.loss = recording_loss
    run.train()

    assert [group["initial_lr"] for group in run.optimizer.groups] == approx(expected["group_initial_lrs"], rel=1e-9)
    logged = metrics(base, run.settings.tag)
    for i, step in enumerate(expected["steps"]):
        tolerance = 1e-5
        if name == "from_scratch":
            tolerance = 1e-4 if i < 3 else 0.05
        assert micro_losses[2 * i : 2 * i + 2] == approx(step["micro_losses"], abs=tolerance)
        assert logged[i]["train/loss_step"] == approx(np.mean(step["micro_losses"]), abs=tolerance)
        schedule = run.stage.plan.schedule(run.first_step + i)._asdict()
        assert schedule == approx({key: step[key] for key in schedule}, rel=1e-9)
    for key, figures in expected.get("final", {}).items():
        final = network.state_dict()[key].double()
        assert final.norm().item() == approx(figures["norm"], rel=1e-4)
        assert (final - start[key]).norm().item() == approx(figures["change_norm"], rel=3e-3)
    for label, wanted in slices.items() if name == "fresh_optimizer" else ():
        step, key = label.split("/")
        ours = torch.load(catalog.find("new", int(step.removeprefix("step"))).model_path)[key]
        n = len(ours)
        rows = slice(None) if ours.ndim == 1 or n <= 4 else slice(0, n, 25 if n == 512 else n // 4)
        assert (ours[rows] - wanted).norm() <= 0.01 * (wanted - start[key][rows]).norm()


def test_our_checkpoint_has_upstreams_form(upstream):
    flags = read_json(upstream / "train.json")["from_scratch"]["flags"].split()
    Trainer(Pretraining(settings_of(*flags, "--num-iterations=1", "--model-tag=new"), CPU)).train()
    ours, theirs = catalog.find("new"), catalog.find("d4")

    def form(value):
        if isinstance(value, dict):
            return {key: form(item) for key, item in value.items()}
        if isinstance(value, list):
            return [item if isinstance(item, int) else form(item) for item in value]
        return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else type(value)

    assert form(torch.load(ours.model_path)) == form(torch.load(theirs.model_path))
    assert form(torch.load(ours.optimizer_path(0))).items() >= form(torch.load(theirs.optimizer_path(0))).items()
    assert ours.meta["model_config"] == theirs.meta["model_config"]
    assert ours.meta.keys() >= theirs.meta.keys()
    for part in ("user_config", "loop_state", "dataloader_state_dict"):
        assert ours.meta[part].keys() >= theirs.meta[part].keys()


def test_scaling(upstream):
    for case in read_json(upstream / "scaling.json"):
        plan = make_plan(settings_of(*case["flags"].split()), 32768)
        config = plan.config
        ours = {key: getattr(config, key) for key in ("n_embd", "n_head", "windows", "scaling_params")}
        ours |= {"flops_per_token": plan.flops / plan.tokens, "total_batch_size": plan.batch_size, "steps": plan.steps}
        assert ours == {key: case[key] for key in ours}
        assert plan.weight_decay == approx(case["weight_decay"], rel=1e-9)
        network = GPT(config, torch.device("meta"), torch.float32)
        assert sum(parameter.numel() for parameter in network.parameters()) == case["parameter_counts"]["total"]
        for group, wanted in zip(parameter_groups(network, plan.learning_rates), case["groups"], strict=True):
            assert group["lr"] == approx(wanted["lr"], rel=1e-9)
            shape = [group["kind"], len(group["params"]), list(group["params"][0].shape)]
            assert shape == [wanted["kind"], wanted["tensors"], wanted["first_shape"]]
        for point in case["schedule"]:
            assert {"step": point["step"], **plan.schedule(point["step"])._asdict()} == approx(point, rel=1e-9)


def test_core_prompts(upstream, base):
    tokenizer = Tokenizer.load()
    for case in read_json(upstream / "core_prompts.json"):
        [task] = open_bundle(base / "eval_bundle", [case["label"]]).tasks
        items = core.make_items(task, tokenizer.encode_document, 16)
        assert items.prompts(case["index"]) == case["prompts"]
        spans = [(span.tokens.tolist(), span.start, len(span.tokens)) for span in items.spans(case["index"])]
        assert spans == list(zip(case["ids"], case["start"], case["end"], strict=True))


def test_core(upstream, base, tmp_path):
    expected = read_json(upstream / "core.json")
    model = load_d4()
    tokenizer = Tokenizer.load()
    bundle = shutil.make_archive(tmp_path / "tasks", "zip", base, "eval_bundle")  # the form that CORE comes in
    base_eval.main(["--eval=core", "--max-per-task=16", f"--eval-bundle={bundle}", f"--json={tmp_path / 'out.json'}"])
    written = (base / "base_eval" / "base_model_d4_000100_max16.csv").read_text()
    assert written == (upstream / "base_model_000100.csv").read_text()
    report = read_json(tmp_path / "out.json")["core"]
    assert (report["name"], report["score"]) == ("CORE", approx(expected["core"]))
    for task, wanted in zip(open_bundle(bundle).tasks, expected["tasks"], strict=True):
        assert task.digest() == wanted["data_sha256"]
        items = core.make_items(task, tokenizer.encode_document, 16)
        results = read_json(report["tasks"][task.label]["items_file"])["value"]
        for index, (result, example) in enumerate(zip(results, wanted["examples"], strict=True)):
            spans = items.spans(index)
            assert result["line"] == example["line"]
            assert [(s.start, len(s.tokens)) for s in spans] == list(zip(example["start"], example["end"], strict=True))
            assert result["correct"] == example["correct"] or example["gap"] <= 2e-4
            if "argmax_hits" in example:
                [log_probs] = model.scorer.run(list(model.objective.scoring_requests(spans[0], Scoring())))
                result["mean_losses"] = [-log_probs.target.mean()]
                assert log_probs.is_best.sum() == example["argmax_hits"]
            assert result["mean_losses"] == approx(example["mean_losses"], abs=5e-5)


def test_gpt2_scores_what_nanochat_gives_it(upstream, tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("openai-community/gpt2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"needs GPT-2 from the model hub ({type(error).__name__})")
    expected = read_json(upstream / "gpt2.json")
    base_eval.main(
        ["--hf-path=openai-community/gpt2", f"--tasks={expected['label']}", f"--json={tmp_path / 'out.json'}"]
    )
    task = read_json(tmp_path / "out.json")["core"]["tasks"][expected["label"]]
    assert task["accuracy"] == approx(expected["accuracy"])
    for result, example in zip(read_json(task["items_file"])["value"], expected["examples"], strict=True):
        assert (result["line"], result["correct"]) == (example["line"], example["correct"])
        assert result["mean_losses"] == approx(example["mean_losses"], abs=5e-4)  # its logits lie near -100
