"""The defaults of a pretraining plan: short rows, the AR share and the shift. Older runs resume without them."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import metrics, random_model, settings_of, tiny_run, train
from pytest import approx

from nanochat.checkpoint import catalog, checkpoint
from nanochat.common.errors import UserError
from nanochat.objectives import OBJECTIVES
from nanochat.objectives.noise import Noise
from nanochat.train import short_rows
from nanochat.train.plan import make_plan

DIFFUSION = ["--objective=diffusion", "--max-seq-len=128", "--device-batch-size=2"]
BOS = 10


def plan_of(*flags, begun=None):
    return make_plan(settings_of("--depth=12", *flags), 32768, begun)


def random_rows(n_rows, length):
    rows = torch.randint(BOS, (n_rows, length + 1), generator=torch.Generator().manual_seed(0))
    rows[:, 0] = BOS
    return rows


def losses(base, tag):
    return [line.get("train/loss_step") for line in metrics(base, tag)]


def forget_keys(saved, *keys):
    """Make it a checkpoint of a version that did not have these keys or flags."""
    meta = json.loads(saved.meta_path.read_bytes())
    for key in keys:
        meta.pop(key, None)
        meta["user_config"].pop(key, None)
    saved.meta_path.write_text(json.dumps(meta))


@pytest.mark.parametrize("recipe", ["plain", "best"])
def test_every_tenth_step_has_short_rows_of_two_lengths(recipe):
    plan = plan_of("--objective=diffusion", f"--recipe={recipe}")
    pieces = [plan.short_rows.pieces(step) for step in range(40)]
    assert pieces[::10] == [64, 8, 64, 8]
    assert pieces.count(1) == 36


@pytest.mark.parametrize("flags", ["--objective=ar", "--objective=block", "--objective=diffusion --short-share=0"])
def test_runs_without_short_rows(flags):
    plan = plan_of(*flags.split())
    assert {plan.short_rows.pieces(step) for step in range(40)} == {1}


def test_a_causal_objective_refuses_short_rows():
    with pytest.raises(UserError, match="needs no --short-share"):
        plan_of("--short-share=0.1")


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("context", [128, 135])
def test_a_short_row_starts_like_a_prompt_and_has_its_own_t(shift, context):
    objective = random_model("diffusion", seq_len=context, shift=shift).objective
    rows = random_rows(6, context)
    batch = short_rows.training_batch(objective, rows, Noise(0, 0, 0, 6), pieces=4)
    length = context // 4
    texts = rows[:, 1 : 1 + 4 * length].reshape(24, length)
    clean = torch.cat([torch.full((24, 1), BOS), texts[:, :-1]], dim=1)
    is_masked = batch.inputs == objective.mask_id
    assert torch.equal(batch.inputs[~is_masked], clean[~is_masked])
    assert not is_masked[:, :2].any()
    is_scored = batch.weights > 0
    assert torch.equal(is_scored.roll(int(shift), dims=1), is_masked)
    assert torch.equal(batch.targets[is_scored], clean[is_masked])
    assert batch.n_tokens == 24 * (length - 2)
    assert batch.t.sort().values.diff().tolist() == approx([1 / 24] * 23, abs=1e-3)


def test_short_rows_get_the_same_noise_in_any_micro_batches():
    objective = random_model("diffusion", seq_len=128).objective
    rows = random_rows(6, 128)
    whole = short_rows.training_batch(objective, rows, Noise(0, 0, 0, 6), pieces=4)
    parts = [short_rows.training_batch(objective, rows[i : i + 2], Noise(0, 0, i, 6), pieces=4) for i in (0, 2, 4)]
    assert torch.equal(whole.inputs, torch.cat([part.inputs for part in parts]))


def test_short_rows_count_their_own_keys_and_the_budget_is_met():
    plan = plan_of("--objective=diffusion", "--target-flops=1e18")
    without_keys = plan.config.flops_per_token() - 12 * 768 * sum(plan.config.windows)
    assert plan.step_flops(0, pieces=64).total == plan.batch_size * (without_keys + 12 * 768 * 12 * 32)
    assert plan.flops == approx(1e18, rel=0.001)


@pytest.mark.parametrize("began_with_them", [True, False])
def test_a_run_resumes_with_the_rows_that_it_began_with(small, began_with_them):
    flags = [*DIFFUSION, "--num-iterations=11", "--save-every=9", "--model-tag=run"]
    train(*flags, *([] if began_with_them else ["--short-share=0"]))
    whole = losses(small, "run")
    finished = catalog.find("run")
    assert finished.meta["format_version"] == 1
    assert finished.meta["short_share"] == (0.1 if began_with_them else 0)
    flops = finished.flops()[0]
    finished.delete()
    if not began_with_them:
        forget_keys(catalog.find("run"), "short_share", "carries_ar_rows")

    resumed = tiny_run(*flags, "--resume")
    resumed.train()
    assert losses(small, "run") == whole
    assert catalog.find("run").flops()[0] == flops == resumed.stage.plan.flops
    with pytest.raises(UserError, match="short_share was .* and is now 0.5"):
        tiny_run(*flags, "--resume-from-step=11", "--short-share=0.5")


@pytest.mark.parametrize("share", [0.01, 0.05, 0.1, 0.2, 0.6, 0.97])
@pytest.mark.parametrize("more", ["--shift", "--total-batch-size=4096 --num-iterations=3000"])
def test_the_ar_share_is_the_one_asked_for(share, more):
    plan = plan_of("--objective=diffusion", f"--ar-share={share}", *more.split())
    ar_rows = [plan.ar_rows(step) for step in range(plan.steps)]
    assert all(0 <= count <= plan.rows for count in ar_rows)
    assert sum(ar_rows) * 2048 * plan.config.flops_per_token() / plan.flops == approx(share, rel=0.02)


def test_a_run_that_began_with_rounded_ar_rows_keeps_them():
    plan = plan_of("--objective=diffusion", "--ar-share=0.01", begun={"step": 5})
    assert {plan.ar_rows(step) for step in range(plan.steps)} == {32}


def test_a_conversion_has_the_shift_unless_it_began_without(small):
    train()
    flags = ["--objective=diffusion", "--init-from=d2", "--save-every=2"]
    assert tiny_run(*flags).model.objective.recipe.shift

    train(*flags, "--no-shift")
    whole = losses(small, "diffusion-d2")
    checkpoint.Checkpoint(checkpoint.tag_dir("diffusion-d2"), 4).delete()
    forget_keys(catalog.find("diffusion-d2"), "shift")
    train(*flags, "--resume")
    assert losses(small, "diffusion-d2") == whole


def test_flags_that_spell_out_what_a_run_did_are_no_change():
    flags = ["--objective=diffusion"]
    older = {"user_config": settings_of(*flags).to_json(), "recipe": {"shift": False}}
    del older["user_config"]["short_share"]
    assert settings_of(*flags).changes_since(older) == []
    assert settings_of(*flags, "--short-share=0", "--no-shift").changes_since(older) == []
    assert len(settings_of(*flags, "--short-share=0.1", "--shift").changes_since(older)) == 2


def test_to_drop_a_flag_is_a_change_and_a_new_default_is_none(monkeypatch):
    given = settings_of("--objective=diffusion", "--short-share=0.3", "--shift")
    begun = {"user_config": given.to_json(), "recipe": given.full_recipe().to_json(), "short_share": 0.3}
    assert given.changes_since(begun) == []
    assert settings_of("--objective=diffusion").changes_since(begun) == [
        "--shift was True and is now False",
        "--short-share was 0.3 and is now 0.1",
    ]
    block = settings_of("--objective=block")
    begun = {"user_config": block.to_json(), "recipe": {"block_size": 8}}
    monkeypatch.setitem(OBJECTIVES["block"].recipes, "plain", replace(block.full_recipe(), fim_share=0.5))
    assert (block.full_recipe().fim_share, block.full_recipe(begun).fim_share) == (0.5, 0)
    assert block.changes_since(begun) == settings_of("--objective=block", "--fim-share=0").changes_since(begun) == []


def test_a_context_too_short_to_cut_refuses_short_rows():
    with pytest.raises(UserError, match="too short to cut"):
        plan_of("--objective=diffusion", "--max-seq-len=64", "--short-share=0.1")
