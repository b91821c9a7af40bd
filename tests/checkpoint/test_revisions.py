"""nanochat's earlier networks: their numbers, what is made from them, and what is refused."""

import shutil
from dataclasses import asdict

import pytest
import torch
from earlier_revisions import HEADS, LAYERS, REVISIONS, WIDTH, logits, random_weights, write_flat
from helpers import CPU, QUICK_EVAL, read_json
from safetensors.torch import load_file, save_file

import nanochat
from nanochat.checkpoint import catalog, revisions
from nanochat.common.errors import UserError
from nanochat.common.files import write_json
from nanochat.data import world_chat
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals.evaluated_model import facts_of, identity
from nanochat.model.config import TODAY, GPTConfig
from nanochat.train.optimizer import LearningRates, parameter_groups
from scripts import base_train, chat_sft, compare, export, models

FEW_STEPS = [
    *("--num-iterations=2", "--device-batch-size=2", "--total-batch-size=128", "--warmup-steps=1"),
    *("--eval-every=-1", "--core-metric-every=-1", "--sample-every=-1"),
]
TOKENS = torch.randint(490, (150,), generator=torch.Generator().manual_seed(0)).tolist()  # over two contexts
TEXT = "Mia lives in a small house by the river, and Tom has a red boat. " * 6


@pytest.fixture
def tokenizer(small):
    """It is not the base directory's, and its size needs padding."""
    return Tokenizer.load().truncated(500)


def our_logits(name):
    network = catalog.find(str(name)).load(CPU).network
    with torch.no_grad():
        hidden = network.hidden(torch.tensor([TOKENS]), network.attention_metadata(len(TOKENS), causal=True))
        return network.logits(hidden)[0].double()


def expected_score(name, tokens, start):
    log_probs = logits(name, 500, tokens[:-1]).log_softmax(-1)
    return log_probs[range(start - 1, len(tokens) - 1), tokens[start:]].sum().item()


def amend(folder, **values):
    path = folder / "meta_000150.json"
    write_json(path, read_json(path) | values)


def fine_tune(name, tmp_path, *flags):
    if not (tmp_path / "chat").exists():
        world_chat.write_files(tmp_path / "chat", 50, seed=0)
    data = f"--data={tmp_path / 'chat' / 'train.jsonl'}"
    chat_sft.main([f"--model-tag={name}", data, "--num-iterations=1", "--eval-tokens=4096", *flags])


@pytest.mark.parametrize("name", REVISIONS)
def test_each_revision_gives_its_own_numbers(tokenizer, tmp_path, name, capsys):
    folder = write_flat(tmp_path / "flat", name, tokenizer)
    torch.testing.assert_close(our_logits(folder), logits(name, 500, TOKENS), atol=1e-4, rtol=0)

    model = nanochat.load(folder)
    assert model.score(TEXT) == pytest.approx(expected_score(name, tokenizer.encode_document(TEXT), 1), abs=2e-3)

    engine = model.engine
    endings = ["Tom has a dog.", "Tom has a cat.", "Mia"]
    for ending, scored in zip(endings, model.score(endings, TEXT, details=True), strict=True):  # as a prefix tree
        tokens = tokenizer.encode_document(TEXT + ending)
        start = len(tokens) - len(scored.token_ids)
        assert scored.log_prob == pytest.approx(expected_score(name, tokens, start), abs=2e-3)

    request = engine.text_request(TEXT[:100], 12, engine.sampling(temperature=0))
    [written] = engine.model.generate([request])  # through the KV cache
    prompt = tokenizer.encode_document(TEXT[:100])
    likeliest = logits(name, 500, prompt + written.tokens).argmax(-1)
    assert len(written.tokens) == 12 and written.tokens == likeliest[len(prompt) - 1 : -1].tolist()
    assert "Note" not in capsys.readouterr().err


@pytest.mark.parametrize("name", REVISIONS)
def test_sizes_and_costs_follow_the_revision(tokenizer, tmp_path, name):
    saved = catalog.find(str(write_flat(tmp_path / "flat", name, tokenizer, context=2048)))
    config = saved.config
    short = REVISIONS[name].short_windows.get(2048, 2048)
    weights = random_weights(name, 512)
    in_matrices = sum(tensor.numel() for key, tensor in weights.items() if ".h." in key or "lm_head" in key)
    assert config.flops_per_token() == 6 * in_matrices + 12 * WIDTH * (2 * short + 2048)
    assert config.embedding_params == sum(tensor.numel() for tensor in weights.values() if tensor.element_size() == 2)
    network = saved.load(CPU).network
    groups = parameter_groups(network, LearningRates(1, 1, 1, 1))
    assert sum(len(group["params"]) for group in groups) == len(weights) and all(group["params"] for group in groups)


def test_the_2025_network_is_that_of_transformers(tokenizer, tmp_path):
    from transformers import NanoChatConfig, NanoChatForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    theirs = NanoChatForCausalLM(NanoChatConfig(vocab_size=500, rms_norm_eps=2**-23, **sizes, **heads))
    renamings = {
        "transformer.wte": "model.embed_tokens",
        "transformer.h": "model.layers",
        "attn.c_proj": "attn.o_proj",
        **{f"attn.c_{part}": f"attn.{part}_proj" for part in "qkv"},
        ".attn.": ".self_attn.",
        "mlp.c_fc": "mlp.fc1",
        "mlp.c_proj": "mlp.fc2",
    }
    weights = random_weights("2025", 500)
    for ours, other in renamings.items():
        weights = {key.replace(ours, other): tensor for key, tensor in weights.items()}
    theirs.load_state_dict(weights)
    with torch.no_grad():
        expected = theirs.eval()(torch.tensor([TOKENS])).logits[0].double()
    folder = write_flat(tmp_path / "flat", "2025", tokenizer)
    torch.testing.assert_close(our_logits(folder), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("objective", ["diffusion", "block"])
def test_a_2025_model_converts_fine_tunes_exports_and_chats(tokenizer, tmp_path, objective):
    own_digest = Tokenizer.load().digest
    folder = write_flat(tmp_path / "flat", "2025", tokenizer)
    amend(folder, dataloader_state_dict={"pq_idx": 1200, "rg_idx": 8})  # a place in another text
    flags = [f"--init-from={folder}", f"--objective={objective}", "--model-tag=new", *FEW_STEPS]
    base_train.main([*flags, "--save-every=1"])
    converted = catalog.find("new")
    finished = {key: tensor.clone() for key, tensor in converted.weights().items()}
    converted.delete()
    base_train.main([*flags, "--resume"])
    torch.testing.assert_close(catalog.find("new").weights(), finished, atol=0, rtol=0)
    assert facts_of(converted)["tokens"] == 150 * 256 + 2 * 128

    fine_tune("new", tmp_path)
    export.main(["-g", "sft/new", f"--out={tmp_path / 'out'}"])
    for name in ("new", "sft/new", str(tmp_path / "out")):
        saved = catalog.find(name)
        assert saved.meta["format_version"] > 1 and saved.tokenizer().digest == tokenizer.digest
        assert saved.meta["model_config"]["architecture"] == asdict(revisions.OF_2025)
    replies = [nanochat.load(name).chat("Hi", 8, temperature=0) for name in ("sft/new", tmp_path / "out")]
    assert replies[0] == replies[1]
    assert Tokenizer.load().digest == own_digest


def test_a_conversion_starts_as_its_parent(tokenizer, tmp_path):
    folder = write_flat(tmp_path / "flat", "2026-03-09", tokenizer)
    no_learning = [f"--{part}-lr=0" for part in ("embedding", "unembedding", "matrix", "scalar")]
    base_train.main([f"--init-from={folder}", "--model-tag=new", *FEW_STEPS, *no_learning])
    torch.testing.assert_close(our_logits("new"), our_logits(folder), atol=0, rtol=0)


def test_metadata_with_almost_nothing_in_it_gives_no_made_up_figures(small, tokenizer, tmp_path, capsys):
    folder = write_flat(tmp_path / "flat", "2025", tokenizer, stage="rl")
    base_train.main([f"--init-from=sft/{folder}", "--objective=diffusion", "--model-tag=new", *FEW_STEPS])
    for name in (f"base/{folder}", "new"):
        facts = facts_of(catalog.find(name))
        assert facts["tokens"] is None and facts["training_flops"] is None
    compare.main([f"base/{folder}", "new", f"--eval-bundle={small / 'eval_bundle'}", *QUICK_EVAL])
    for source in ("base", "sft"):
        fine_tune(f"{source}/{folder}", tmp_path, f"--out-tag=from-{source}")
    models.main([])
    assert "sft/from-sft" in capsys.readouterr().out


def test_an_earlier_run_in_the_base_directory_is_built_on_but_not_resumed(small, tmp_path):
    folder = write_flat(small / "base_checkpoints" / "d3", "2025", Tokenizer.load())
    torch.save([{"state": {}}, {"state": {}}], folder / "optim_000150_rank0.pt")  # one for AdamW, one for Muon
    fine_tune("d3", tmp_path)
    assert catalog.find("sft/d3").config.architecture == revisions.OF_2025
    with pytest.raises(SystemExit, match="earlier revision.*--init-from=d3@150"):
        base_train.main(["--depth=3", "--resume-from-step=150"])


def test_what_release_bf1b882_made_of_march_2026(tokenizer, tmp_path):
    """It read that network as today's, with the smear and the backout at zero."""
    folder = write_flat(tmp_path / "flat", "2026-03-09", tokenizer)
    out = tmp_path / "out"
    export.main(["-g", str(folder), f"--out={out}"])
    zeros = {"smear_gate.weight": torch.zeros(1, 24), "smear_lambda": torch.zeros(1), "backout_lambda": torch.zeros(1)}
    save_file(load_file(out / "model.safetensors") | zeros, tmp_path / "filled")
    shutil.move(tmp_path / "filled", out / "model.safetensors")
    stated = read_json(folder / "meta_000150.json")["model_config"]
    as_exported = read_json(out / "config.json") | {"format_version": 1, "model_config": stated}

    write_json(out / "config.json", as_exported)  # untouched weights get their own numbers
    torch.testing.assert_close(our_logits(out), our_logits(folder), atol=0, rtol=0)
    write_json(out / "config.json", as_exported | {"recipe": {}})  # those that it trained keep its numbers
    assert catalog.find(str(out)).config == GPTConfig(**stated, architecture=TODAY)


@pytest.mark.parametrize(("eval_tokens", "cap"), [(40 * 2**19, 15), (80 * 2**19, 20)])
def test_a_cap_that_the_files_do_not_settle_is_said_and_can_be_stated(tokenizer, tmp_path, capsys, eval_tokens, cap):
    folder = write_flat(tmp_path / "flat", "2026-01-16", tokenizer)
    amend(folder, user_config={"depth": 3, "fp8": True, "eval_tokens": eval_tokens})
    torch.testing.assert_close(our_logits(folder), logits("2026-01-16", 500, TOKENS, cap=cap), atol=1e-4, rtol=0)
    assert f"logit cap of {cap}" in capsys.readouterr().err
    guessed = identity(catalog.find(str(folder)))

    other = 35 - cap
    config = read_json(folder / "meta_000150.json")["model_config"]
    amend(folder, model_config=config | {"architecture": {"logit_cap": other}})
    torch.testing.assert_close(our_logits(folder), logits("2026-01-16", 500, TOKENS, cap=other), atol=1e-4, rtol=0)
    assert "logit cap" not in capsys.readouterr().err and identity(catalog.find(str(folder))) != guessed


def test_a_lost_window_pattern_is_said(tokenizer, tmp_path, capsys):
    folder = write_flat(tmp_path / "flat", "2026-01-16", tokenizer, stage="sft")
    config = read_json(folder / "meta_000150.json")["model_config"]
    del config["window_pattern"]
    amend(folder, model_config=config)
    nanochat.load(folder)
    assert "without short windows" in capsys.readouterr().err


def test_a_file_from_a_compiled_network_loads(tokenizer, tmp_path):
    folder = write_flat(tmp_path / "flat", "2025", tokenizer)
    weights = {f"_orig_mod.{key}": tensor for key, tensor in random_weights("2025", 500).items()}
    torch.save(weights, folder / "model_000150.pt")
    torch.testing.assert_close(our_logits(folder), logits("2025", 500, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"bigram_lambdas": torch.zeros(3)}, "it has bigram_lambdas"),
        ({"x0_lambdas": None}, "it lacks x0_lambdas"),
        ({"smear_lambda": torch.zeros(1)}, "it has smear_lambda"),
        ({"transformer.h.2.attn.ve_gate.weight": torch.zeros(2, 16)}, "reads 16 channels"),
        ({"step": 3}, "more than named tensors"),
    ],
)
def test_an_unknown_revision_is_refused_as_such(tokenizer, tmp_path, changes, reason):
    folder = write_flat(tmp_path / "flat", "2026-03-09", tokenizer)
    weights = random_weights("2026-03-09", 500) | changes
    torch.save({key: value for key, value in weights.items() if value is not None}, folder / "model_000150.pt")
    with pytest.raises(UserError, match=f"revision or a fork .* does not know: .*{reason}"):
        nanochat.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_experts": 8}, "does not know: its model_config has n_experts"),
        ({"n_layer": 10**9}, "have 3 layers"),
        ({"n_embd": 2**20}, "does not fit"),
        ({"n_head": 0}, "bad model_config"),
        ({"architecture": {"logit_cap": "20"}}, "bad model_config"),
    ],
)
def test_a_config_that_is_not_the_weights_is_refused(tokenizer, tmp_path, changes, message):
    folder = write_flat(tmp_path / "flat", "2025", tokenizer)
    amend(folder, model_config=read_json(folder / "meta_000150.json")["model_config"] | changes)
    with pytest.raises(UserError, match=message):
        nanochat.load(folder)
