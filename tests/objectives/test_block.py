"""Block diffusion and the recipes."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CPU, QUICK_EVAL, metrics, random_model, read_json, settings_of, tiny_run, train
from pytest import approx
from torch.nn.attention.flex_attention import create_mask

from nanochat.checkpoint import catalog
from nanochat.common.errors import UserError
from nanochat.data import conversation
from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import Engine
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.scoring import Scoring, Span
from nanochat.inference.sequence import GenerationRequest, Tool
from nanochat.infill.templates import with_template
from nanochat.model.attention import attend, segment_metadata
from nanochat.model.gpt import IGNORE
from nanochat.objectives import two_streams
from nanochat.objectives.batch import hidden_states
from nanochat.objectives.mdlm import MaskedDiffusionRecipe
from nanochat.objectives.noise import Noise
from nanochat.train.chat_loader import ChatLoader
from nanochat.train.plan import make_plan
from scripts import base_train, compare

SHIFTS = pytest.mark.parametrize("shift", [False, True])
ROW = torch.randint(11, (1, 17), generator=torch.Generator().manual_seed(0))
BYTES = Tokenizer.train([""], 265)


def block_model(shift=True, **options):
    return random_model("block", shift=shift, block_size=4, draft_head=False, **options)


@torch.no_grad()
def stream_logits(model, batch):
    return model.network.logits(hidden_states(model.network, batch))[0]


def two_stream_log_prob(model, text, block, i):
    """Of each token at position len(text) + i, by the training path: no cache and no tree."""
    length = len(text)
    clean = model.objective.causal_stream.training_batch(torch.tensor([[*text, 0]]), Noise(0, 0, 0, 1))
    tokens = np.array([[[IGNORE if token == model.objective.mask_id else token for token in block]]])
    blocks = two_streams.Blocks(np.array([[length]]), tokens)
    batch = model.objective._join(clean, blocks, np.zeros((1, 1, 6)), validation=True)
    batch.inputs[0, length:] = torch.tensor(block)
    batch.segments.previous[0, length + 1 :] = torch.tensor(block[:-1])
    return stream_logits(model, batch)[length + i - model.objective.recipe.shift].log_softmax(-1)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("seq_len", [16, 6], ids=["full", "windows"])
def test_who_sees_whom_in_both_back_ends(seq_len):
    model = block_model(seq_len=seq_len)
    segments = model.objective.validation_batch(ROW, Noise(0, 0, 0, 1)).segments
    sparse, dense = (
        segment_metadata(model.network.config, segments, torch.float32, each).masks[0] for each in (True, False)
    )
    position = [*range(16), *range(1, 17)]
    for q, k in itertools.product(range(32), repeat=2):
        start = 1 + (q - 16) // 4 * 4
        if q < 16:  # the clean stream
            wanted = k <= q
        elif k < 16:  # a copy, looking at the clean stream
            wanted = k < start
        else:
            wanted = start <= position[k] < start + 4
        assert dense[0, 0, q, k] == (wanted and abs(position[q] - position[k]) <= seq_len)
    assert torch.equal(create_mask(sparse.mask_mod, 1, 1, 32, 32, device="cpu"), dense)
    q, k, v = torch.randn(3, 2, 32, 2, 16, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(attend(q, k, v, sparse, False), attend(q, k, v, dense, False))


@SHIFTS
@pytest.mark.parametrize("kind", ["training_batch", "validation_batch"])
def test_no_prediction_sees_its_token_or_a_later_clean_one(shift, kind):
    model = block_model(shift)
    for step in range(4):
        batch = getattr(model.objective, kind)(ROW, Noise(0, step, 0, 1))
        before = stream_logits(model, batch)
        noisy = batch.segments.groups[0] > 0
        predicts = batch.segments.positions[0] + torch.where(noisy, int(shift), 1)
        scored = batch.weights[0] > 0
        assert torch.equal(batch.targets[0, scored], ROW[0, predicts[scored]])
        for i in range(1, 17):
            rows = ROW.clone()
            rows[0, i] = (rows[0, i] + 1) % 11
            other = getattr(model.objective, kind)(rows, Noise(0, step, 0, 1))
            change = (stream_logits(model, other) - before).abs().amax(-1)
            assert not change[scored & (predicts == i)].any()
            if torch.equal(other.inputs[0, noisy], batch.inputs[0, noisy]):  # else its noisy copy is on show
                assert not change[predicts <= i].any()
            assert i == 16 or change[i] > 0


def test_the_clean_stream_is_an_exact_ar_model():
    model = block_model()
    both, alone = (
        stream_logits(each, each.objective.training_batch(ROW, Noise(0, 0, 0, 1)))
        for each in (model, model.causal_stream)
    )
    torch.testing.assert_close(both[:16], alone, atol=1e-5, rtol=0)


@SHIFTS
def test_the_elbo_averages_over_all_orders_within_blocks(shift):
    model = block_model(shift)
    tokens = [0, 3, 7, 5, 2, 9, 4]
    n = 4000
    exact = 0.0
    for start in (1, 5):  # the second block is cut short
        block = tokens[start : start + 4]
        totals = []
        for order in itertools.permutations(range(len(block))):
            shown = [model.objective.mask_id] * 4
            total = 0.0
            for i in order:
                total -= two_stream_log_prob(model, tokens[:start], shown, i)[block[i]].item()
                shown[i] = block[i]
            totals.append(total)
        exact += np.mean(totals)
    batch = model.objective.validation_batch(torch.tensor([tokens]).expand(n, -1), Noise(0, 0, 0, n))
    assert batch.n_tokens == 6 * n
    with torch.no_grad():
        assert model.loss(batch) / n == approx(exact, rel=0.015)
    assert model.scorer.log_probs([Span(np.array(tokens), 1)], Scoring("bound", 2000)) == approx([-exact], rel=0.015)


@pytest.mark.parametrize("weight", ["bound", "uniform"])
@torch.no_grad()
def test_a_uniform_model_has_the_stated_losses(weight):
    rows = ROW.expand(3000, -1)
    for name, factor, options in (("block", 1.3, {"draft_head": False}), ("diffusion", 1, {})):
        model = random_model(name, loss_weight=weight, shift=True, **options)
        model.network.lm_head.weight.data.zero_()
        for batch, times in (
            (model.objective.training_batch(rows, Noise(0, 0, 0, 3000)), factor),
            (model.objective.validation_batch(rows, Noise(0, 0, 0, 3000)), 1),
        ):
            assert model.loss(batch) / batch.n_tokens == approx(times * math.log(11), rel=0.02)
    assert (len(model.objective.training_batch(rows, Noise(0, 0, 0, 3000)).weights.unique()) == 2) == (
        weight == "uniform"
    )


@SHIFTS
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_left_to_right_masks_to_the_blocks_end(shift, stride):
    model = block_model(shift, seq_len=8)
    tokens = ROW[0].tolist()
    steps = []
    for i in range(3, 13):
        start = i - (i - 3) % 4
        shown = i - (i - 3) % 4 % stride
        block = (tokens[start:shown] + [model.objective.mask_id] * 4)[:4]
        steps.append(two_stream_log_prob(model, tokens[:start], block, i - start)[tokens[i]].item())
    scoring = Scoring(stride=stride)
    whole = Span(np.array(tokens[:13]), 3)
    singly = [Span(np.array(tokens[: i + 1]), i, origin=3) for i in range(3, 13)]
    assert model.scorer.log_probs([whole, *singly], scoring) == approx([sum(steps), *steps], abs=1e-4)
    assert model.objective.causal_tokens(whole) == sum(map(model.objective.causal_tokens, singly)) == 3 * shift


@pytest.mark.parametrize("name", ["diffusion", "block"])
@SHIFTS
def test_cached_and_shifted_decoding_draws_from_what_left_to_right_scores(name, shift):
    model = random_model(name, seq_len=8, shift=shift)
    prompt = [1, 2, 3]
    updates = list(model.decode([GenerationRequest(prompt, 27, SamplingParams(0, order="left-to-right"))]))
    drawn = sum(np.log(event.confidence) for update in updates for event in update.events)
    span = Span(np.array(prompt + updates[-1].tokens), 3)
    assert model.scorer.log_probs([span], Scoring()) == approx([drawn], abs=1e-3)
    assert model.scorer.is_greedy([span], Scoring()) == [True]


def test_with_the_shift_the_output_before_a_mask_predicts_it():
    plain, shifted = (
        random_model("diffusion", shift=each).objective.validation_batch(ROW, Noise(0, 0, 0, 1))
        for each in (False, True)
    )
    assert torch.equal(plain.inputs, shifted.inputs)
    assert shifted.weights[0, -1] == 0
    assert torch.equal(shifted.weights[0, :-1] > 0, shifted.inputs[0, 1:] == 11)
    assert torch.equal(shifted.targets[0, :-1], ROW[0, 1:16])


@SHIFTS
@pytest.mark.parametrize(("temperature", "top_k"), [(0, 0), (1, 0), (3, 5)])
def test_speculation_gives_causals_tokens(shift, temperature, top_k):
    model = block_model(shift, seq_len=8, kv_heads=1)  # the texts outrun its windows
    rng = np.random.default_rng(0)
    model.network.lm_head.weight.data *= 0.5
    tool = Tool(9, lambda tokens: [10] * (len(tokens) % 3))
    requests = [
        GenerationRequest(
            rng.integers(11, size=n).tolist(),
            int(limit),
            SamplingParams(temperature, top_k, seed=seed),
            [0] if seed % 2 else [],
            tool,
        )
        for seed, (n, limit) in enumerate(rng.integers(1, 30, (40, 2)))
    ]

    def run(mode, some):
        return model.generate([replace(request, sampling=replace(request.sampling, mode=mode)) for request in some])

    causal = run("causal", requests)
    for ours in (run("speculative", requests), [run("speculative", [request])[0] for request in requests[:8]]):
        for fast, slow in zip(ours, causal, strict=False):
            assert (fast.tokens, fast.finish, fast.end) == (slow.tokens, slow.finish, slow.end)
            assert fast.passes <= slow.passes + 1
    if temperature:  # so that the cases are real: calls, ends, and drafts both kept and rejected
        assert any(u.forced for u in causal)
        assert {u.finish for u in causal} == {"stop", "length"}
        updates = list(
            model.decode(
                [replace(request, sampling=replace(request.sampling, mode="speculative")) for request in requests]
            )
        )
        assert any(u.rejected for u in updates)
        assert sum(u.passes for u in updates if u.finish) < sum(u.passes for u in causal)


def test_a_chat_block_holds_one_assistant_span_and_then_eos_padding():
    parts = conversation.split_calls("aa<<bb=OO>>ccccc")
    reply = [{"role": "user", "content": "UU"}, {"role": "assistant", "content": parts}]
    model = block_model(vocab_size=265)
    talks = [reply * 2]
    allowed = {*b"abc", *(BYTES.special[name] for name in ("assistant_end", "python_start", "python_end"))}
    loader = ChatLoader(talks, model.objective, BYTES, (4, 64), 0, CPU)
    for [batch] in (next(loader) for _ in range(10)):
        assert set(batch.inputs[:, 64:].flatten().tolist()) <= allowed | {265}
        assert set(batch.targets[batch.weights > 0].tolist()) <= allowed
    [batches] = ChatLoader(talks, model.objective, BYTES, (1, 64), 0, CPU, whole_epochs=True, validation=True).epoch()
    scored = torch.cat([batch.targets[batch.targets != IGNORE] for batch in batches])
    assert bytes(sorted(scored[scored < 256].tolist())) == b"a" * 4 + b"b" * 4 + b"c" * 10


def test_options_of_a_mode_choose_it():
    engine = Engine("m", block_model(vocab_size=265), BYTES, True)
    assert engine.sampling(steps=2).mode == "diffusion" != engine.sampling().mode
    with pytest.raises(UserError, match="steps is for the diffusion mode"):
        engine.sampling(steps=2, mode="causal")
    with pytest.raises(UserError, match="has no infill.* use a diffusion model"):
        with_template(engine, engine.text_request("", 1, SamplingParams()), [-1])


def test_a_bare_diffusion_run_is_plain_mdlm_and_flags_beat_a_recipe():
    bare, best = (settings_of("--objective=diffusion", *flags) for flags in ([], ["--recipe=best", "--no-shift"]))
    plain = MaskedDiffusionRecipe(loss_weight="bound", shift=False, ar_share=0, t_margin=0, noise_schedule="linear")
    assert bare.full_recipe() == plain
    assert (bare.tag, best.tag) == ("diffusion-d20", "diffusion-best-d20")
    assert best.full_recipe().loss_weight == "uniform"
    assert not best.full_recipe().shift
    for flags, message in [
        ("--shift", "is for --objective diffusion or block"),
        ("--objective=block --ar-share=1", "never"),
    ]:
        with pytest.raises(UserError, match=message):
            settings_of(*flags.split()).full_recipe()


@pytest.mark.parametrize("name", ["diffusion", "block"])
def test_the_budget_and_the_ar_share_are_in_flops(name):
    plan = make_plan(settings_of(f"--objective={name}", "--depth=12", "--ar-share=0.6", "--target-flops=1e18"), 32768)
    ar_flops = sum(map(plan.ar_rows, range(plan.steps))) * 2048 * plan.config.flops_per_token()
    assert plan.flops == approx(1e18, rel=0.001)
    assert ar_flops / plan.flops == approx(0.6, abs=0.003)
    assert plan.ar_rows(0) == plan.rows > plan.ar_rows(plan.steps - 1)
    assert bool(plan.ar_mix.later_rows) == (name != "block")


@pytest.mark.parametrize("flags", ["--objective=diffusion --recipe=best", "--objective=block --no-draft-head"])
def test_every_input_token_is_counted(small, flags):
    run = tiny_run(*flags.split(), "--window-pattern=L")
    fed = []
    loss = run.model.loss
    run.model.loss = lambda batch: fed.append(batch) or loss(batch)
    run.train()
    assert {batch.causal for batch in fed} == {True, False}
    flops = sum(batch.inputs.numel() for batch in fed) * run.stage.plan.config.flops_per_token()
    assert (
        flops
        == run.stage.plan.flops
        == catalog.find().flops()[0]
        == metrics(small, run.stage.setup.tag)[-1]["total_training_flops"]
    )


def test_the_device_batch_does_not_change_which_rows_are_ar(small):
    def rows(size):
        run = tiny_run("--objective=diffusion", "--ar-share=0.5", f"--device-batch-size={size}")
        return sorted(
            (batch.causal, row) for batch in run.stage.step_data(0).micro_batches for row in batch.inputs.tolist()
        )

    assert rows(1) == rows(8)
    assert sum(causal for causal, _ in rows(1)) == 3
    large = tiny_run("--objective=diffusion", "--recipe=best", "--total-batch-size=8192", "--device-batch-size=16")
    assert (
        sorted((b.causal, len(b.inputs)) for b in large.stage.step_data(0).micro_batches)
        == [(False, 16)] * 8 + [(True, 16)] * 8
    )


def test_a_converted_model_starts_as_its_parent_and_inherits_its_flops(small, tmp_path, capsys):
    train()
    flags = ["--device-batch-size=4", "--total-batch-size=256", "--num-iterations=2", "--init-from=d2"]
    flags += ["--eval-every=-1", "--core-metric-every=-1", "--sample-every=-1", "--objective=block"]
    span = [Span(np.arange(20), 5)]
    parent = catalog.find("d2")
    converted = tiny_run(*flags).model.causal_stream
    assert converted.scorer.log_probs(span, Scoring()) == parent.load(CPU).scorer.log_probs(span, Scoring())
    base_train.main(flags)  # with no flag for the shape
    compare.main(["d2", "block-d2", *QUICK_EVAL, f"--json={tmp_path / 'out.json'}"])
    ar, block = read_json(tmp_path / "out.json").values()
    assert block["training_flops"] == ar["training_flops"] + catalog.find("block-d2").flops()[0] > ar["training_flops"]
    assert block["bpb"]["is_bound"]
    assert not block["causal"]["bpb"]["is_bound"]
    assert block["epochs"] > ar["epochs"]
    assert 0 == block["causal"]["core"]["causal_share"] < block["core"]["causal_share"]
    out = capsys.readouterr().out
    assert all(text in out for text in ("block-d2 denoiser", "block-d2 causal", "inherited", "by the clean stream"))
    for wrong, message in [("--depth=3", "has n_layer 2"), ("--init-from=block-d2", "needs an AR model")]:
        with pytest.raises(SystemExit, match=message):
            base_train.main([*flags, wrong, "--model-tag=other"])


@pytest.mark.parametrize("name", ["diffusion", "block"])
def test_nanochats_checkpoint_converts_and_beats_a_start_from_nothing(upstream, base, name):
    flags = "--depth=4 --aspect-ratio=8 --head-dim=16 --max-seq-len=128 --total-batch-size=512 --num-iterations=12"
    flags = [*flags.split(), f"--objective={name}", "--recipe=best", "--eval-every=100", "--eval-tokens=4096"]
    train(*flags, "--model-tag=scratch")
    train(*flags, "--model-tag=converted", "--init-from=d4")
    assert catalog.find("converted").meta["val_bpb"] < 0.9 * catalog.find("scratch").meta["val_bpb"]


def test_the_margin_leaves_out_the_extremes_in_training_alone():
    model = random_model("diffusion", t_margin=0.2)
    rows = torch.zeros(50, 2001).long()
    training, validation = (
        (make(rows, Noise(0, 0, 0, 50)).inputs == 11).float().mean(1)
        for make in (model.objective.training_batch, model.objective.validation_batch)
    )
    assert [training.min(), training.max(), validation.min(), validation.max()] == approx([0.2, 0.8, 0, 1], abs=0.03)
