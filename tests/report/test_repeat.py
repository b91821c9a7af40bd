"""A report's "To repeat this" is followed in an empty folder, and gives the same weights."""

import html
import json
import re
import shlex
import shutil
import subprocess

import pytest
from earlier_revisions import write_flat
from helpers import CPU, FEW_STEPS, QUICK_EVAL, TINY, launching_only, train

from nanochat import dataset
from nanochat.checkpoint import catalog
from nanochat.common import invocation, provenance
from nanochat.common.files import base_dir, write_json, write_jsonl
from nanochat.data import shards, world, world_chat
from nanochat.data.tokenizer import Tokenizer
from nanochat.pipeline import processes, sweep_grid
from nanochat.report import repeat
from nanochat.report.portable import Inputs
from nanochat.report.sweep_report import SweepReport
from nanochat.report.table import Table
from scripts import __main__ as cli
from scripts import base_train, speedrun, sweep

USER = "alice-of-host-wonderland"
COMPARE = {"command": "compare", "arguments": {}}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The author's, with their text, conversations and config. The base directory is in it."""
    folder = tmp_path / USER
    for number in range(2):
        write_jsonl(folder / "my texts" / f"{number}.jsonl", [{"text": text} for text in world.documents(300, number)])
    world_chat.write_files(folder / "chat", 60, seed=0)
    (folder / "few.toml").write_text(FEW_STEPS)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("NANOCHAT_BASE_DIR", str(folder / "base"))
    return folder


def nanochat(*words):
    cli.main([str(word) for word in words])


def commands_of(script, folder):
    """Runs the script in bash, where `nanochat` only prints its words. Returns the base directory, and those words."""
    shim = "nanochat() { printf '%s\\0' \"$@\"; printf '\\1'; }"
    program = f'{shim}\n{script}\nprintf %s "$NANOCHAT_BASE_DIR"'
    done = subprocess.run(["bash", "-ec", program], cwd=folder, capture_output=True, text=True, check=True)
    *calls, base = done.stdout.split("\1")
    return base, [call.split("\0")[:-1] for call in calls]


def follow(page, given, tmp_path, monkeypatch):
    """On "another machine", which has only the files in `given`, by their places. Returns the commands' names."""
    assert USER not in page and str(tmp_path) not in page
    assert set(re.findall("<dt><code>(.*?)</code>", page)) == set(given)
    folder = tmp_path / "reader"
    (folder / "inputs").mkdir(parents=True)
    for place, source in given.items():
        shutil.move(source, folder / place)
    shutil.rmtree(tmp_path / USER)
    [script] = re.findall('<pre class="script">(.*?)</pre>', page, re.DOTALL)
    base, commands = commands_of(html.unescape(script), folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("NANOCHAT_BASE_DIR", base)
    for words in commands:
        cli.main(words)
    return [words[0] for words in commands]


def weights(*names):
    return [catalog.find(name).digest for name in names]


def report():
    [path] = base_dir().glob("base_eval/*.html")
    assert USER not in path.name
    return path.read_text()


def test_steps_typed_by_hand_are_repeated_with_the_parent_of_a_converted_model(home, tmp_path, monkeypatch):
    config = f"--config={home / 'few.toml'}"
    questions = home / "chat" / "questions.jsonl"
    questions.write_text("".join((home / "chat" / "test.jsonl").read_text().splitlines(keepends=True)[:2]))
    nanochat("data_import", home / "my texts", "--max-chars=150", config)
    nanochat("tok_train", config, "--doc-cap=100")
    nanochat("base_train", config, "--model-tag=parent", "--save-every=2", "--sample-every=-1")
    nanochat("base_train", config, "--objective=diffusion", "--init-from=parent@2", "--no-shift", "--sample-every=-1")
    nanochat("chat_sft", config, "-g", "diffusion-d2", "--data", home / "chat" / "train.jsonl")
    nanochat(
        "decode_eval", "diffusion-d2", "-i", "sft", "--questions", questions, "-m", 2, "--ways", "default", "steps=1"
    )
    nanochat("chat_eval", "--data", questions, "-m", 2, f"--json={home / 'chat.json'}")
    nanochat("export", "-g", "parent", "--out", home / "shared")
    nanochat("compare", home / "shared", "diffusion-d2", config, "--only=bpb")
    assert not any(USER.encode() in path.read_bytes() for path in (home / "shared").iterdir())
    before = weights("diffusion-d2", "sft/diffusion-d2")
    page = report()

    given = {
        "inputs/text": home / "my texts",
        "inputs/train.jsonl": home / "chat" / "train.jsonl",
        "inputs/questions.jsonl": questions,
        "inputs/shared": home / "shared",
    }
    assert follow(page, given, tmp_path, monkeypatch) == [
        *("data_import", "tok_train", "base_train", "base_train", "chat_sft", "decode_eval", "chat_eval", "compare")
    ]
    assert weights("diffusion-d2", "sft/diffusion-d2") == before
    first_table = re.compile("<table>.*?</table>", re.DOTALL)
    assert first_table.search(report())[0] == first_table.search(page)[0]


def test_a_speedrun_is_repeated_as_one_and_a_model_that_was_trained_again_is_not(home, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "launch", launching_only("data_import", "tok_train", "base_train"))
    (home / "mine.toml").write_text(f'extends = "{home}/few.toml"\n[base_train]\nsample-every = -1  # by {USER}\n')
    nanochat("speedrun", home / "mine.toml", "--data", home / "my texts", "--set", "base_train.matrix-lr=0.01")
    train("--overwrite")
    nanochat("compare", "d2", "diffusion-d2", "--only=bpb", *QUICK_EVAL)
    before = weights("d2", "diffusion-d2")
    names = follow(report(), {"inputs/my texts": home / "my texts"}, tmp_path, monkeypatch)
    assert names == ["speedrun", "base_train", "compare"]
    assert weights("d2", "diffusion-d2") == before


def script_for(name, tmp_path):
    instructions = repeat.for_comparison([catalog.find(name)], COMPARE)
    return instructions, commands_of(instructions.script, tmp_path)[1]


def test_an_older_run_keeps_the_defaults_of_its_time(small, tmp_path):
    train("--objective=diffusion", "--max-seq-len=128", "--device-batch-size=2", "--short-share=0")
    saved = catalog.find()
    meta = {key: value for key, value in saved.meta.items() if key not in ("short_share", "provenance")}
    meta["user_config"] = {key: value for key, value in meta["user_config"].items() if key != "short_share"}
    write_json(saved.meta_path, meta)
    write_json(
        shards.read_dir() / shards.ORIGIN_FILE, {"origin": {"world": "", "max_chars": 200}, "counts": {"documents": 7}}
    )

    instructions, [data, training, _] = script_for("diffusion-d2", tmp_path)
    assert speedrun.parse(data[1:]).world_documents == 7
    assert "was not recorded" in instructions.notes[0]
    assert base_train.parse(training[1:]).short_share == 0


def test_what_nanochat_made_is_asked_for_and_not_made_up(upstream):
    instructions = repeat.for_comparison([catalog.find()], COMPARE)
    assert {"inputs/tokenizer", f"inputs/{catalog.find().tag}"} <= set(instructions.needs)
    assert "base_train" not in instructions.script and "tok_train" not in instructions.script


def test_downloads_and_a_mixture_become_their_commands(home, tmp_path):
    texts = home / "my texts"
    nanochat("data_import", texts / "1.jsonl", texts / "0.jsonl", "--weights", 3, 1, f"--config={home / 'few.toml'}")
    _, [words, _] = commands_of(repeat.for_sweep([], COMPARE).script, tmp_path)
    assert words[:3] == ["data_import", "inputs/1.jsonl", "inputs/0.jsonl"]
    assert words[-3:] == ["--weights", "3.0", "1.0"]

    (shards.read_dir() / shards.ORIGIN_FILE).unlink()
    shards.all_paths()[-1].rename(shards.read_dir() / shards.shard_name(dataset.VALIDATION_SHARD))
    assert "nanochat dataset --num-files=1\n" in repeat.for_sweep([], COMPARE).script


def test_a_model_converted_from_a_published_folder_needs_that_folder_and_no_tokenizer(home, tmp_path, monkeypatch):
    nanochat("data_import", home / "my texts", f"--config={home / 'few.toml'}")
    parent = write_flat(home / "published", "2025", Tokenizer.train(world.documents(100, 0), 300), stage="rl")
    flags = [flag for flag in TINY if not flag.startswith(("--depth", "--aspect-ratio", "--head-dim"))]
    nanochat("base_train", *flags, "--objective=diffusion", f"--init-from=rl/{parent}", "--model-tag=new")
    before = weights("new")
    instructions = repeat.for_comparison([catalog.find("new")], {"command": "models", "arguments": {}})
    no_table = Table([], [], [])
    page = SweepReport("", no_table, {}, [], no_table, []).html(provenance.describe(CPU), instructions)
    names = follow(page, {"inputs/text": home / "my texts", "inputs/published": parent}, tmp_path, monkeypatch)
    assert names == ["data_import", "base_train", "models"]
    assert weights("new") == before


def test_a_parent_from_elsewhere_is_named_by_its_repository_or_given_a_place(chatty, tmp_path):
    saved = catalog.find("sft/d2")
    for folder in ("base_data_climbmix", "tokenizer"):
        (tmp_path / "inputs" / folder).mkdir(parents=True)
    flags = saved.meta["user_config"] | {"model_tag": "far"}
    shown_as = {"someone/far": "someone/far", f"sft//home/{USER}/far": "sft/inputs/far", "far": "inputs/far"}
    shown_as["someone/far@4"] = "someone/far"
    for typed, shown in shown_as.items():
        saved.amend(user_config=flags, provenance={"command": f"chat_sft -g {typed}"})
        _, [*_, training, _] = script_for("sft/d2", tmp_path)
        assert f"--model-tag={shown}" in training


def test_a_sweeps_paths_get_places_wherever_they_stand_and_text_stays_text(home, tmp_path):
    prompts = ["/usr $HOME `x`", "it's\nEOF"]
    words = [f"--config={home / 'few.toml'}", "--vary", f"init-from={home}/a/final,{home}/b/final", "--nproc=2"]
    words += ["--objectives=diffusion:init-from=a/b/c", f"--set=compare.json={home}/out.json"]
    words += [f"--set=base_train.sample-prompts={json.dumps(prompts)}", f"--set=base_train.run={USER}"]
    script = Inputs().shell(invocation.with_config(sweep.build_parser(), sweep.build_parser().parse(words)))
    varied = sweep_grid.parse_varied([words[2]])
    grid = sweep_grid.make_grid("few", [sweep_grid.parse_entry("diffusion")], varied, seeds=[1])
    assert USER not in script + "".join(run.tag + run.cell.name for run in grid)
    _, [typed] = commands_of(script, tmp_path)
    assert shlex.join(typed[:3]) == "sweep --config=few.toml --objectives=diffusion:init-from=a/b/c"
    assert "--vary=init-from=inputs/final,inputs/2/final" in typed
    assert base_train.parse([*TINY, *typed[-2:]]).sample_prompts == prompts
