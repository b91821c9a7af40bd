"""A run keeps its best weights, and TAG@best and TAG@STEP name them."""

import json

import pytest
from helpers import QUICK_EVAL, read_json, tiny_run, train

from nanochat.checkpoint import best, catalog, checkpoint
from nanochat.common.errors import Stopped, UserError
from scripts import compare, export

FLAGS = ["--num-iterations=6", "--eval-every=1"]
FIGURES = [9.0, 5.0, 4.0, 4.5, 3.0, 3.5, 3.6]  # by step


def scripted_run(*flags, figures=FIGURES):
    """Its validations give these figures, and it is killed where they end."""
    run = tiny_run(*FLAGS, *flags)

    def validate(step, is_last):
        if step == len(figures):
            raise Stopped
        return figures[step]

    run.stage.validate = validate
    return run


def kept_steps():
    return [copy.step for copy in best.copies(checkpoint.tag_dir("d2"))]


def weights(name):
    return {key: tensor.tolist() for key, tensor in catalog.find(name).weights().items()}


def test_the_best_weights_are_kept_once_and_found_by_either_name(small, capsys):
    scripted_run().train()
    assert "best at step 4, with 3.0000. That model is d2@best" in capsys.readouterr().out
    assert kept_steps() == [4] and checkpoint.saved_steps(checkpoint.tag_dir("d2")) == [6]
    scripted_run("--save-every=2", "--model-tag=all").train()
    assert not best.copies(checkpoint.tag_dir("all"))
    assert weights("d2@best") == weights("base/d2@4") == weights("all@best") == weights("all@4") != weights("d2")
    assert [catalog.find(name).name for name in ("d2", "d2@best", "d2@04", "@best")] == [
        "d2",
        "d2@best",
        "d2@4",
        "d2@best",
    ]
    assert catalog.find("d2", step=4).name == "d2" and catalog.find("d2@best").meta["val_bpb"] == 3.0

    scripted_run("--resume", figures=[0.1] * 7).train()  # it is finished, and only validated again
    assert catalog.find("d2@best").step == 4
    scripted_run("--overwrite", figures=sorted(FIGURES, reverse=True)).train()
    assert catalog.find("d2@best").step == 6 and kept_steps() == []


def test_a_killed_run_has_the_best_of_the_steps_that_it_ends_with(small):
    with pytest.raises(Stopped):
        scripted_run(figures=FIGURES[:3]).train()
    assert catalog.find("d2@best").step == catalog.find("d2@2").step == 2
    with pytest.raises(UserError, match="only its best weights"):
        catalog.find("d2")
    with pytest.raises(UserError, match="already holds a run, up to step 2"):
        scripted_run()
    with pytest.raises(UserError, match="--seed was 42 and is now 1"):
        scripted_run("--resume", "--seed=1")
    with pytest.raises(Stopped):
        scripted_run("--resume", "--save-every=3", figures=FIGURES[:5]).train()
    assert catalog.find("d2@best").step == 4
    # It goes on from step 3. On a GPU, step 4 may then come out otherwise.
    scripted_run("--resume", figures=[*FIGURES[:4], 4.1, 4.2, 4.3]).train()
    assert catalog.find("d2@best").step == 2 and kept_steps() == [2]


def test_an_older_run_has_a_best_only_if_that_was_its_last_step(small):
    for tag, figures in (("d2", FIGURES), ("falling", sorted(FIGURES, reverse=True))):
        scripted_run(f"--model-tag={tag}", figures=figures).train()
        saved = catalog.find(tag)
        for key in ("best_step", "best_val_bpb", "val_step"):
            del saved.meta["loop_state"][key]
        saved.meta_path.write_text(json.dumps(saved.meta))
        scripted_run(f"--model-tag={tag}", "--resume", figures=figures).train()
    assert catalog.find("falling@best").step == 6
    with pytest.raises(UserError, match="no best step on record"):
        catalog.find("d2@best")


def test_names_that_cannot_be_met_say_why(small, tmp_path):
    scripted_run().train()
    export.main(["-g", "d2@best", f"--out={tmp_path / 'out'}"])
    assert catalog.find(f"{tmp_path / 'out'}@4").step == 4
    for name, step, message in [
        ("d2@5", None, r"Its steps: \[4, 6\]"),
        ("d2@best", 6, "is step 4, and the flags ask for step 6"),
        ("d3@best", None, "no checkpoint tagged d3"),
        (f"{tmp_path / 'out'}@best", None, "no best step on record"),
    ]:
        with pytest.raises(UserError, match=message):
            catalog.find(name, step)
    with pytest.raises(SystemExit, match="names a step of d2"):
        train("--model-tag=d2@best")
    with pytest.raises(SystemExit, match=r"Resume from one of these: \[6\]"):
        train("--resume-from-step=4")
    train("--model-tag=lr@3")  # which names no step of any run
    assert catalog.find("lr@3").step == catalog.find("lr@3@4").step == 4


def test_steps_of_one_run_are_scored_apart_and_can_be_converted(small, tmp_path):
    scripted_run().train()
    compare.main(["d2", "d2@best", "--only=bpb", *QUICK_EVAL, f"--json={tmp_path / 'out.json'}"])
    models = read_json(tmp_path / "out.json")
    assert [models[name]["step"] for name in ("d2", "d2@best")] == [6, 4]
    assert models["d2"]["bpb"] != models["d2@best"]["bpb"]
    train("--objective=diffusion", "--init-from=d2@best")
    assert catalog.find("diffusion-d2").meta["inherited"]["step"] == 4
