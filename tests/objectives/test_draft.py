"""The draft head: its training, its likelihood, and the modes that decode with it."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CPU, QUICK_EVAL, random_model, read_json, tiny_run, train
from pytest import approx

from nanochat.checkpoint import catalog
from nanochat.common.errors import UserError
from nanochat.data import conversation
from nanochat.data.tokenizer import Tokenizer
from nanochat.inference import forward
from nanochat.inference.decoding import Decoder
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.sequence import ForwardInput, GenerationRequest, Tool
from nanochat.model import graphs
from nanochat.model.cache import KVCache
from nanochat.model.gpt import IGNORE
from nanochat.objectives import draft
from nanochat.objectives.batch import hidden_states
from nanochat.objectives.noise import Noise
from nanochat.train.chat_loader import ChatLoader
from scripts import base_eval

SHIFTS = pytest.mark.parametrize("shift", [False, True])
ROWS = torch.randint(11, (6, 33), generator=torch.Generator().manual_seed(0))
BYTES = Tokenizer.train([""], 265)


def head_model(shift=True, block_size=4, **options):
    return random_model("block", shift=shift, block_size=block_size, draft_head=True, **options)


@pytest.fixture(params=["few masks", "masks after every token, as on CUDA"])
def device_kind(request, monkeypatch):
    monkeypatch.setattr(graphs, "GRAPH_DEVICES", () if request.param == "few masks" else ("cpu",))


@torch.no_grad()
def parallel_nats(model, row, with_masks=True):
    stream = model.objective.parallel_stream(with_masks)
    return stream.validation_loss(model.network, stream.validation_batch(torch.tensor([row]), None)).item()


# Training


@SHIFTS
@torch.no_grad()
def test_a_state_depends_on_the_tokens_before_its_own_and_on_no_other(shift):
    model = head_model(shift, seq_len=32)

    def states_of(row):
        batch = model.objective.training_batch(row, Noise(0, 0, 0, 1))
        blocks = batch.draft_blocks
        return draft.head_states(model.network, hidden_states(model.network, batch), blocks), blocks

    before, blocks = states_of(ROWS[:1])
    predicted = blocks.predictors[:, 1:] + 1  # each state's token
    assert torch.equal(ROWS[0, predicted], blocks.tokens[:, 1:])
    assert {bool(slots[0] >= 32) for slots in blocks.slots} == {True, False}  # with masks, and without
    for position in range(1, 33):
        row = ROWS[:1].clone()
        row[0, position] = (row[0, position] + 1) % 11
        changed = (states_of(row)[0] - before).abs().amax(-1) > 0
        assert torch.equal(changed, predicted > position)


def test_the_loss_does_not_depend_on_the_device_batch():
    model = head_model(seq_len=32, fim_share=0.5)
    rows = model.objective.training_rows(ROWS, Noise(0, 0, 0, 6))
    whole = model.loss(model.objective.training_batch(rows, Noise(0, 0, 0, 6)))
    parts = [model.loss(model.objective.training_batch(rows[i : i + 2], Noise(0, 0, i, 6))) for i in (0, 2, 4)]
    assert whole.item() == approx(sum(parts).item(), rel=1e-5)


def test_the_head_is_no_part_of_the_elbo():
    model = head_model(seq_len=32)
    batch = model.objective.validation_batch(ROWS, Noise(0, 0, 0, 6))
    model.objective.validation_loss(model.network, batch).backward()
    assert all(weight.grad is None for weight in model.network.draft_head.parameters())
    model.loss(model.objective.training_batch(ROWS, Noise(0, 0, 0, 6))).backward()
    assert all(weight.grad.any() for weight in model.network.draft_head.parameters())


@pytest.mark.parametrize("weight", ["bound", "uniform"])
def test_the_heads_flops_are_counted(weight):
    model = head_model(seq_len=32, loss_weight=weight)
    batches = [model.objective.training_batch(ROWS, Noise(0, step, 0, 6)) for step in range(200)]
    config = model.network.config
    head_tokens = np.mean([batch.draft_blocks.slots.numel() for batch in batches]) / 6
    weights = sum(weight.numel() for weight in model.network.draft_head.parameters())
    head_flops = head_tokens * (6 * weights + 8 * model.network.lm_head.weight.numel())
    network_flops = batches[0].inputs.size(1) * config.flops_per_token()
    assert model.objective.row_flops().total - network_flops == approx(head_flops, rel=0.03)


def test_in_fine_tuning_the_head_reads_and_learns_only_the_assistants_tokens():
    parts = conversation.split_calls("aaaaaaa<<bb=OO>>ccccccc")
    talk = [{"role": "user", "content": "UU"}, {"role": "assistant", "content": parts}] * 2
    model = head_model(vocab_size=265, seq_len=64)
    ends = {BYTES.special[name] for name in ("assistant_end", "python_end")}
    loader = ChatLoader([talk], model.objective, BYTES, (4, 64), 0, CPU)
    for [batch] in (next(loader) for _ in range(10)):
        for tokens in batch.draft_blocks.tokens.tolist():
            learned = [token for token in tokens if token != IGNORE]
            assert tokens[: len(learned)] == learned
            assert set(learned[:-1]) <= {*b"abc", BYTES.special["python_start"]}
            assert learned[-1] in {*b"abc", BYTES.special["python_start"], *ends}


def test_the_head_rests_in_the_ar_steps_and_then_learns(small):
    run = tiny_run("--objective=block", "--num-iterations=8", "--save-every=1")
    first = {name: weight.clone() for name, weight in run.model.network.draft_head.state_dict().items()}
    run.train()
    n_ar_steps = run.stage.plan.ar_warmup_steps
    for step, has_learned in [(n_ar_steps, False), (8, True)]:
        weights = catalog.find("block-d2", step).weights()
        assert [not torch.equal(weights[f"draft_head.{name}"], first[name]) for name in first] == [has_learned] * 3


def test_only_a_model_with_the_head_has_its_bpb_and_the_newer_format(small, tmp_path):
    for flags, has_head in [([], True), (["--no-draft-head", "--fim-share=0"], False)]:
        train("--objective=block", "--overwrite", *flags)
        base_eval.main(["-g", "block-d2", "--eval=bpb", *QUICK_EVAL, f"--json={tmp_path / 'out.json'}"])
        result = read_json(tmp_path / "out.json")
        assert ("parallel" in result["bpb"]) == has_head
        assert "parallel" not in result["causal"]["bpb"]
        assert catalog.find().meta["format_version"] == (2 if has_head else 1)


# The likelihood


@SHIFTS
@pytest.mark.parametrize("with_masks", [True, False])
def test_the_parallel_likelihood_adds_up_to_one(shift, with_masks):
    model = head_model(shift, block_size=3, vocab_size=2)
    texts = itertools.product(range(2), repeat=5)
    assert sum(np.exp(-parallel_nats(model, [0, *text], with_masks)) for text in texts) == approx(1, abs=1e-5)


@SHIFTS
def test_parallel_samples_follow_that_likelihood(shift):
    model = head_model(shift, block_size=3, vocab_size=2)
    n = 3000
    requests = [GenerationRequest([0], 5, SamplingParams(seed=seed, mode="parallel")) for seed in range(n)]
    updates = model.generate(requests)
    assert {update.passes for update in updates} == {2}
    counts = Counter(tuple(update.tokens) for update in updates)
    texts = list(itertools.product(range(2), repeat=5))
    seen = np.array([counts[text] for text in texts])

    def chi_square(with_masks):
        expected = n * np.exp([-parallel_nats(model, [0, *text], with_masks) for text in texts])
        return ((seen - expected) ** 2 / expected).sum()

    assert chi_square(with_masks=True) < 61 < chi_square(with_masks=False)  # 0.1% at 31 degrees of freedom


@SHIFTS
def test_greedy_parallel_decoding_has_that_likelihood_far_past_the_windows(shift, device_kind):
    model = head_model(shift, seq_len=8, kv_heads=1)
    updates = list(model.decode([GenerationRequest([3], 30, SamplingParams(0, mode="parallel"))]))
    drawn = sum(np.log(event.confidence) for update in updates for event in update.events)
    assert parallel_nats(model, [3, *updates[-1].tokens]) == approx(-drawn, abs=1e-3)


# Decoding


@torch.no_grad()
def test_each_branch_of_masks_is_as_if_it_were_alone(device_kind):
    network = head_model(seq_len=8).network
    text = ROWS[0, :20].tolist()
    branches = [17, 18, 20]
    cache = KVCache(network, 1, 40)
    cache.start([text])
    cache.hidden([ForwardInput(text[:16], [15], [])])
    together = cache.hidden([ForwardInput(text + [11] * 12, list(range(20, 32)), [], noisy=12, branches=branches)])
    for outputs, n in zip(together.clone().split(4), branches, strict=True):
        cache.start([text])
        alone = cache.hidden([ForwardInput(text[:n] + [11] * 4, list(range(n, n + 4)), [], noisy=4)])
        torch.testing.assert_close(outputs, alone, atol=1e-4, rtol=0)


def varied_requests(temperature, top_k):
    rng = np.random.default_rng(0)
    tool = Tool(9, lambda tokens: [10] * (len(tokens) % 3))
    requests = []
    for seed, (n, limit) in enumerate(rng.integers(1, 30, (24, 2)).tolist()):
        sampling = SamplingParams(temperature, top_k, seed=seed)
        prompt = rng.integers(11, size=n).tolist()
        requests.append(GenerationRequest(prompt, limit, sampling, [0] * (seed % 2), tool, min_tokens=seed % 5))
    return requests


def in_mode(mode, requests):
    return [replace(request, sampling=replace(request.sampling, mode=mode)) for request in requests]


@SHIFTS
@pytest.mark.parametrize(("temperature", "top_k"), [(0, 0), (1, 0), (3, 5)])
def test_speculation_with_the_head_gives_causals_tokens(shift, temperature, top_k, device_kind):
    model = head_model(shift, block_size=6, seq_len=12, kv_heads=1)  # the texts outrun its windows
    model.network.lm_head.weight.data *= 0.5
    requests = varied_requests(temperature, top_k)
    causal = model.generate(in_mode("causal", requests))
    for mode in ("speculative", "auto"):
        together = model.generate(in_mode(mode, requests))
        alone = [model.generate([request])[0] for request in in_mode(mode, requests[:8])]
        for fast, slow in [*zip(together, causal, strict=True), *zip(alone, causal, strict=False)]:
            assert (fast.tokens, fast.finish, fast.end, fast.forced) == (
                slow.tokens,
                slow.finish,
                slow.end,
                slow.forced,
            )
            assert fast.passes <= slow.passes
    if temperature:  # so that the cases are real: calls, ends, and drafts both kept and rejected
        updates = list(model.decode(in_mode("speculative", requests)))
        assert any(update.forced for update in causal)
        assert {update.finish for update in causal} == {"stop", "length"}
        assert any(update.rejected for update in updates)
        assert sum(update.passes for update in updates if update.finish) < sum(update.passes for update in causal)


@SHIFTS
def test_a_draft_after_a_check_is_what_the_parallel_mode_would_write_there(shift, monkeypatch):
    monkeypatch.setattr(graphs, "GRAPH_DEVICES", ("cpu",))  # so that the check has masks
    model = head_model(shift, seq_len=32)
    model.network.lm_head.weight.data *= 0.3
    request = GenerationRequest([1, 2], 25, SamplingParams(mode="speculative"))
    updates = [update for update in model.decode([request]) if update.drafted]
    assert len({later.committed - earlier.committed for earlier, later in itertools.pairwise(updates)}) > 1
    for update in updates:
        decoder = Decoder(model.objective, model.new_forward())
        decoder.add(*in_mode("parallel", [request]))
        [state] = decoder.live
        state.tokens = update.tokens[: update.committed - 1]
        state.pending_input = model.objective.next_input(state)
        assert decoder.step()[0].tokens[: len(update.tokens)] == update.tokens


def test_on_a_cpu_a_pass_has_one_block_of_masks_at_first_and_none_once_drafts_fail():
    model = head_model(block_size=8, seq_len=64)
    decoder = Decoder(model.objective, model.new_forward())
    decoder.add(GenerationRequest([1, 2], 40, SamplingParams(mode="speculative")))
    masks = []
    for _ in range(6):
        masks.append(decoder.live[0].pending_input.noisy)
        decoder.step()
    assert masks == [8, 8, 0, 0, 0, 0]


def test_the_default_mode_drafts_only_for_few_sequences_of_a_small_network(monkeypatch):
    model = head_model(seq_len=32)
    request = GenerationRequest([1], 12, SamplingParams(**model.objective.decoding_defaults(is_chat=False)))
    assert any(update.drafted for update in model.decode([request]))
    assert not any(update.drafted for update in model.decode([request] * 16))
    monkeypatch.setattr(forward, "SMALL_NETWORK", 1000)
    assert not any(update.drafted for update in model.decode([request]))


def test_the_head_draws_no_banned_token():
    model = head_model(seq_len=32)
    requests = [
        GenerationRequest([1], 12, SamplingParams(seed=seed, mode="parallel"), range(5), banned=[5, 6], min_tokens=6)
        for seed in range(30)
    ]
    updates = model.generate(requests)
    assert {token for update in updates for token in update.tokens} == {7, 8, 9, 10}
    assert min(len(update.tokens) for update in updates) == 6


def test_parallel_needs_the_head():
    model = random_model("block", draft_head=False)
    assert model.objective.decoding_defaults(is_chat=False)["mode"] == "causal"
    with pytest.raises(UserError, match="needs a draft head"):
        model.generate([GenerationRequest([1], 4, SamplingParams(mode="parallel"))])
