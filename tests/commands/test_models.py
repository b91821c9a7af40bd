"""`models` lists, plots and deletes runs."""

import io

import pytest
from helpers import metrics, read_json, signal_at, tiny_run, train

from nanochat.checkpoint import catalog, checkpoint, runs
from nanochat.report import charts, run_list
from scripts import models


def listed(tmp_path, *flags):
    models.main([f"--json={tmp_path / 'out.json'}", *flags])
    return {run["name"]: run for run in read_json(tmp_path / "out.json")["models"]}


@pytest.fixture
def delete(monkeypatch):
    def with_answer(name, answer="y\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        models.main([f"--delete={name}"])

    return with_answer


def test_a_run_is_seen_before_its_first_checkpoint_and_cannot_be_deleted_then(small, tmp_path, delete):
    assert listed(tmp_path) == {}
    run = tiny_run("--objective=diffusion", "--eval-every=2")
    seen = {}

    def look(step, *_):
        if step == 3:
            seen.update(listed(tmp_path, f"--plot={tmp_path / 'out.svg'}")["diffusion-d2"])
            with pytest.raises(SystemExit, match="still training"):
                delete("diffusion-d2")
        return {}

    run.stage.evaluate = look
    run.train()
    log = metrics(small, "diffusion-d2")
    assert [seen[key] for key in ("status", "objective", "step", "steps")] == ["training", "diffusion", 3, 4]
    assert seen["bpb"] == log[2]["val/bpb"] and seen["bpb_is_bound"]
    assert "diffusion-d2 (an upper bound)" in (tmp_path / "out.svg").read_text()

    done = listed(tmp_path)["diffusion-d2"]
    assert (done["status"], done["step"], done["bpb"]) == ("finished", 4, log[4]["val/bpb"])
    assert done["parameters"] == sum(parameter.numel() for parameter in run.model.network.parameters())
    assert done["disk_bytes"] == sum(path.stat().st_size for path in run.folder.iterdir())


def test_nanochats_own_runs_are_listed(upstream, tmp_path):
    run = listed(tmp_path)["d4"]
    assert (run["status"], run["objective"], run["depth"], run["step"]) == ("finished", "ar", 4, 100)


def test_curves_count_the_epochs_of_a_parent(small, monkeypatch):
    flags = ["--unique-tokens=512", "--eval-every=2"]
    train(*flags)
    train(*flags, "--objective=diffusion", "--init-from=d2")
    monkeypatch.setattr(charts, "curves", lambda *arguments: arguments[-1])
    series = run_list.plot(runs.all_runs(), None, "epochs")
    assert [[point.x for point in points] for points in series.values()] == [[1, 2], [3, 4]]
    assert series["d2"][-1].y == catalog.find("d2").meta["val_bpb"]


def test_deleting_asks_and_spares_what_rests_on_the_run(small, tmp_path, delete, capsys):
    train()
    flags = ["--objective=diffusion", "--init-from=d2@4", "--resume"]
    signal_at(tiny_run(*flags), 2)
    assert [listed(tmp_path)["diffusion-d2"][key] for key in ("status", "step", "steps")] == ["stopped", 2, 4]
    with pytest.raises(SystemExit, match="diffusion-d2 started from d2 and has not finished"):
        delete("d2")
    train(*flags)
    for name, answer, message in [
        ("d2", "", "Nothing was deleted"),
        ("d2", "n\n", "Nothing was deleted"),
        ("d2@4", "y\n", "is one step"),
        ("..", "y\n", "no run"),
        ("", "y\n", "no run"),
    ]:
        with pytest.raises(SystemExit, match=message):
            delete(name, answer)

    folder = checkpoint.tag_dir("d2")
    checkpoint.tag_dir("link").symlink_to(folder)
    delete("link")
    assert catalog.find("d2").step == 4
    (folder / "notes.txt").touch()
    delete("d2")
    assert "Made from it: diffusion-d2" in capsys.readouterr().out
    assert [path.name for path in folder.iterdir()] == ["notes.txt"] and list(listed(tmp_path)) == ["diffusion-d2"]
    delete("base/diffusion-d2")
    assert not checkpoint.tag_dir("diffusion-d2").exists()
