import json

import pytest
import torch
from helpers import CPU, metrics, tiny_run, train

from nanochat.checkpoint import catalog, checkpoint, export
from nanochat.checkpoint.meta import FORMAT_VERSION
from nanochat.common.errors import UserError
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals import samples
from nanochat.train import folder
from scripts import tok_train


def test_a_model_is_never_picked_across_objectives(small):
    train("--depth=3")
    train()
    assert catalog.find().tag == "d3"
    train("--objective=diffusion", "--depth=3")
    train("--objective=diffusion")
    with pytest.raises(UserError, match=r"d2 \(ar\), d3 \(ar\), diffusion-d2 .* --model-tag or --objective"):
        catalog.find()
    assert [catalog.find(objective=name).tag for name in ("ar", "diffusion")] == ["d3", "diffusion-d3"]
    for wrong, message in [
        ({"tag": "difusion-d2"}, "Did you mean diffusion-d2"),
        ({"tag": "d2", "objective": "diffusion"}, "fits none of"),
        ({"tag": "d2", "step": 3}, r"Its steps: \[4\]"),
        ({"tag": "base/../d2"}, "no folder ../d2"),
    ]:
        with pytest.raises(UserError, match=message):
            catalog.find(**wrong)


def test_a_run_is_not_overwritten_by_surprise(small):
    train()
    with pytest.raises(SystemExit, match="already holds a run, up to step 4.*--resume.*--overwrite"):
        train("--num-iterations=2")
    with pytest.raises(SystemExit, match="total batch"):
        train("--overwrite", "--total-batch-size=7")
    assert catalog.find().step == 4 and len(metrics(small, "d2")) == 5
    train("--num-iterations=2", "--overwrite")
    assert checkpoint.saved_steps(checkpoint.tag_dir("d2")) == [2] and len(metrics(small, "d2")) == 3


def test_the_tokenizer_under_a_checkpoint_is_guarded(small):
    train()
    with pytest.raises(SystemExit, match="needs the tokenizer"):
        tok_train.main(["--vocab-size=512"])
    tok_train.main(["--vocab-size=512", "--max-chars=20000", "--overwrite"])
    assert Tokenizer.load().vocab_size == 512  # so its size alone would not give it away
    with pytest.raises(UserError, match="trained with another tokenizer"):
        catalog.find().load(CPU)


def test_resuming_checks_the_run_and_obeys_learning_rates(small):
    train("--save-every=2")
    with pytest.raises(UserError, match="objective was ar and is now diffusion"):
        tiny_run("--resume-from-step=2", "--objective=diffusion", "--model-tag=d2", "--overwrite")
    with pytest.raises(UserError, match="total_batch_size was 256 and is now 512"):
        tiny_run("--resume-from-step=2", "--total-batch-size=512", "--overwrite")
    run = tiny_run("--resume-from-step=2", "--matrix-lr=0", "--overwrite")
    before = [matrix.clone() for matrix in run.model.network.transformer.h.parameters()]
    run.train()
    assert all(map(torch.equal, before, run.model.network.transformer.h.parameters()))
    assert [line["step"] for line in metrics(small, "d2")] == list(range(5))
    catalog.find(step=2).optimizer_path(0).unlink()
    with pytest.raises(UserError, match="optim_000002_rank0.pt is damaged or missing"):
        tiny_run("--resume-from-step=2")


def test_a_damaged_newest_checkpoint_is_named_and_passed_over(small, capsys):
    train("--save-every=2")
    path = catalog.find().model_path
    path.write_bytes(path.read_bytes()[:5000])
    assert catalog.find().step == 2 and "Passing over step 4" in capsys.readouterr().err


def test_the_last_step_is_saved_before_it_is_evaluated(small, monkeypatch):
    def out_of_memory(*args):
        raise MemoryError

    monkeypatch.setattr(samples, "complete", out_of_memory)
    with pytest.raises(MemoryError):
        train("--sample-every=100")
    assert catalog.find().step == 4 and catalog.find().load(CPU)


def test_weights_that_do_not_fit_their_config_are_refused(small):
    train()
    saved = catalog.find()
    torch.save(torch.load(saved.model_path) | {"stranger": torch.zeros(1)}, saved.model_path)
    with pytest.raises(UserError, match="does not fit .*stranger"):
        catalog.find().load(CPU)


def test_a_newer_format_is_refused(small):
    train()
    catalog.find().amend(format_version=FORMAT_VERSION + 1)
    with pytest.raises(UserError, match="Upgrade"):
        catalog.find().load(CPU)


def test_an_unknown_objective_is_refused_on_resuming_too(small):
    train("--save-every=2")
    catalog.find(step=2).amend(objective="flow")
    with pytest.raises(UserError, match="Upgrade"):
        tiny_run("--resume-from-step=2", "--overwrite")


@pytest.mark.parametrize(
    ("flags", "version"),
    [
        ("--objective=ar", 1),
        ("--objective=block", 2),
        ("--objective=block --no-draft-head --fim-share=0", 1),
        ("--objective=diffusion --recipe=best", 1),
        ("--objective=diffusion --noise-schedule=linear", 1),
        ("--objective=diffusion --noise-schedule=cosine", 2),
    ],
)
def test_a_file_has_the_oldest_format_that_holds_its_recipe(small, tmp_path, flags, version):
    """Release bf1b882 refuses any format above 1 by name, and would fail on a key in the recipe that it lacks."""
    train(*flags.split(), "--num-iterations=1")
    saved = catalog.find()
    export.write(saved, tmp_path / "export", card="")
    for each in (saved, catalog.find(str(tmp_path / "export"))):
        meta = json.loads(each.meta_path.read_bytes())
        release_reads_it = meta["recipe"].keys() <= {"loss_weight", "shift", "ar_share", "t_margin", "block_size"}
        assert (meta["format_version"], release_reads_it) == (version, version == 1)
        recipe = each.load(CPU).objective.recipe
        assert getattr(recipe, "noise_schedule", "linear") == ("cosine" if "cosine" in flags else "linear")


def test_two_runs_cannot_share_a_tag(small):
    with folder.claim(checkpoint.tag_dir("d2"), []), pytest.raises(SystemExit, match="Another run is writing"):
        train()


def test_a_shorter_resumed_run_cannot_hide_behind_the_old_runs_end(small):
    train("--save-every=2")
    with pytest.raises(SystemExit, match="up to step 4"):
        train("--resume-from-step=2", "--num-iterations=3")
    train("--resume-from-step=2", "--num-iterations=3", "--overwrite")
    assert checkpoint.saved_steps(checkpoint.tag_dir("d2")) == [2, 3]
