"""A user's text: read as it was saved, kept apart from validation, and trained on whole."""

import json
import os
import random
import shutil
import signal
from collections import Counter

import pytest

from nanochat.common.files import write_json, write_jsonl
from nanochat.data import importer, json_files, readers, shards
from nanochat.data.loader import Loader
from nanochat.data.tokenizer import Tokenizer
from scripts import data_import, tok_train

BYTES = Tokenizer.train([""], 265)


def prose(seed, n_sentences):
    rng = random.Random(seed)
    words = ["fern", "moss", "pine", "owl", "brook", "stone", "mist", "path"]
    return " ".join(" ".join(rng.choices(words, k=12)) + "." for _ in range(n_sentences))


def write_texts(path, texts):
    write_jsonl(path, ({"text": text} for text in texts))
    return path


def run(*arguments):
    data_import.main([*map(str, arguments), "--config=demo", "--max-chars=6000"])


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.txt", "a\n<|endoftext|>\nb<|endoftext|>c\n<|endoftext|>\n", ["a", "b", "c"]),
        ("a.py", 'def f():\n    return "<|endoftext|>"\n', ['def f():\n    return "<|endoftext|>"']),
        ("a.tsv", 'title\ttext\n"Go\ta\nOn\tb\n6"\tc\n', ["a", "b", "c"]),
        ("a.tsv", 'id\ttext\n1\t"Go," he said.\n2\t"No."\n', ['"Go," he said.', '"No."']),
        ("a.tsv", 'id\ttext\n1\t"a ""b""\nc"\n', ['a "b"\nc']),
        ("a.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
        ("a.csv", "\n", []),
        ("a.tsv", "text\tauthor, year\na, b\tc\n", ["a, b"]),
        ("a.csv", "id,text,a|b|c|d\n1,a,b\n", ["a"]),
        ("a.csv", "text;price, EUR\na;1,5\n", ["a"]),
        ("a.csv", 'id,"long\nname",text\n1,2,a\n', ["a"]),
        ("a.csv", 'id,text,"a, b"\n1,  a,2\n', ["  a"]),
        ("a.json", '{"data": ["a", "b"]}', ["a", "b"]),
        ("a.json", '{"train": ["a"], "dev": [{"text": "b"}], "labels": ["x"]}', ["a", "b"]),
        ("a.csv", "id;text\n1;a, b\n", ["a, b"]),
        ("a.csv", "Notes,\n\nid,text\n1,a\n#2,#b\n", ["a", "#b"]),
        ("a.csv", 'text\na, b\n"c\nd"\n', ["a, b", "c\nd"]),
        ("a.json", '[{"text": "a", "score": NaN}]\n{"text": "b"}', ["a", "b"]),
        ("a.json", '{"version": 1, "data": [{"text": "a"}, {"text": "b"}]}', ["a", "b"]),
        ("a.jsonl", '[{"text": "a"}, {"text": "b"}]\n[\n {"text": "c"}\n]', ["a", "b", "c"]),
        pytest.param("a.jsonl", '{"text": "é", "id": ' + "9" * 5000 + "}", ["é"], id="integer"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_is_read_as_it_was_meant(tmp_path, monkeypatch, name, content, documents, encoding):
    monkeypatch.setattr(json_files, "READ_CHARS", 3)
    (tmp_path / name).write_text(content, encoding=encoding, newline="\r\n")
    assert list(readers.read_documents(tmp_path / name, "text")) == documents


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.jsonl", b'{"body": "a post", "tags": [{"text": "fun"}]}', "no field text.*--text-field"),
        ("b.jsonl", b'{"version": 1}\n{"text": "a"}', "line 1 has no field text"),
        ("b.jsonl", b'{"text": "a"}\n["id1", "b"]', r"line 2 \(item 1\) is not an object"),
        ("b.json", b'{"train": [{"id": 0}, {"text": "a"}], "test": [{"text": "b"}]}', "no field text"),
        ("b.json", b'{"data": [{"text": "a"}, {"te', "is not JSON"),
        ("b.csv", "id,text\n1,café\n".encode("cp1252"), "UTF-8"),
        ("b.csv", b"id,text\n1,a\ntext,id\nb,2\n", "line 3 is the header again"),
    ],
)
def test_a_file_of_text_that_cannot_be_read_whole_stops_a_folders_import(tmp_path, name, content, message):
    folder = tmp_path / "texts"
    folder.mkdir()
    write_texts(folder / "a.jsonl", (prose(i, 3) for i in range(40)))
    (folder / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(folder)
    assert not shards.all_paths()


def test_weights_that_would_fill_the_disk_are_refused(tmp_path):
    paths = [write_texts(tmp_path / f"{n}.jsonl", (prose(100 * n + i, 3) for i in range(40))) for n in range(2)]
    with pytest.raises(SystemExit, match="over 1000 times"):
        run(*paths, "--weights", 1, 1e-320)


@pytest.mark.parametrize("context", [8, 256, 2048])
def test_an_epoch_serves_every_token_once(tmp_path, context):
    run(write_texts(tmp_path / "a.jsonl", (f"{i}山川草木。" * (1 + i * i % 90) for i in range(40))))
    text = "".join(shards.documents("train")).encode()
    loader = Loader(BYTES, "train", 1, context)
    served = []
    while loader.epoch == 1:
        [row] = next(loader).tolist()
        assert row[0] == BYTES.bos
        served += [token for token in row if token != BYTES.bos]
    assert bytes(served[: len(text)]) == text and len(served) < len(text) + context


def test_whole_packing_resumes_on_other_ranks_with_nothing_lost(tmp_path):
    run(write_texts(tmp_path / "a.jsonl", (prose(i, 3) for i in range(40))))
    ranks = [Loader(BYTES, "train", 2, 50, rank, 2) for rank in range(2)]
    rows = [next(loader) for loader in ranks for _ in range(3)]
    states = [loader.state() for loader in ranks]
    again = Loader(BYTES, "train", 2, 50, 1, 2)
    again.restore(states)
    assert next(again).equal(next(ranks[1]))
    alone = Loader(BYTES, "train", 1, 1)
    alone.restore(states)
    while alone.epoch == 1:
        rows.append(next(alone))
    served = Counter(token for batch in rows for token in batch.flatten().tolist() if token != BYTES.bos)
    assert served == Counter("".join(shards.documents("train")).encode())


def test_the_estimate_is_the_epochs_that_are_served(tmp_path, capsys):
    run(write_texts(tmp_path / "a.jsonl", (f"{prose(i, 2)}山川草木。" for i in range(200))))
    estimate = float(capsys.readouterr().out.split("for about ")[1].split()[0].replace(",", ""))
    tok_train.main(["--config=demo"])
    tokenizer = Tokenizer.load()
    loader = Loader(tokenizer, "train", 200, 128)
    next(loader)
    epochs_a_token = loader.documents_served / loader.n_documents / (200 * 128)
    planned = data_import.planned_tokens("demo", [], "ar", tokenizer.vocab_size)
    assert estimate == pytest.approx(planned * epochs_a_token, rel=0.01)


@pytest.mark.parametrize("between", ["\n\n", "\n", " "])
def test_chapters_beside_their_book_do_not_leak(tmp_path, between):
    chapters = [prose(i, 8) for i in range(40)]
    run(write_texts(tmp_path / "a.jsonl", [*chapters, between.join(chapters)]))
    train = " ".join(shards.documents("train"))
    val = list(shards.documents("val"))
    assert len(val) >= 8 and not any(text[:130] in train or text[-130:] in train for text in val)
    assert all(chapter in train for chapter in chapters if chapter not in val)


def test_boilerplate_stays_in_training(tmp_path):
    notice = prose("notice", 4)
    texts = [f"{notice}\n{prose(i, i % 8)}" for i in range(80)]
    run(write_texts(tmp_path / "a.jsonl", texts))
    assert sorted([*shards.documents("train"), *shards.documents("val")]) == sorted(texts)
    assert f"{notice}\n" not in shards.documents("val")


def test_weights_give_shares_and_drop_nothing(tmp_path):
    first = write_texts(tmp_path / "a.jsonl", (f"A {prose(i, 2)}" for i in range(300)))
    second = write_texts(tmp_path / "b.jsonl", (f"B {prose(-i, 1)}" for i in range(1, 100)))
    with pytest.raises(SystemExit, match="for each of the 2 path"):
        run(first, second, "--weights", 1)
    run(first, second, "--weights", 1, 3)
    train = list(shards.documents("train"))
    val = list(shards.documents("val"))
    assert sum(len(text) for text in train if text[0] == "B") / sum(map(len, train)) == pytest.approx(0.75, abs=0.01)
    assert len(set(train)) + len(val) == 399
    with pytest.raises(SystemExit, match="other text or settings"):
        run(first, second, "--weights", 1, 2)


def test_code_is_read_and_strays_are_counted(tmp_path, monkeypatch, base, capsys):
    (tmp_path / "code").mkdir()
    for i in range(12):
        (tmp_path / "code" / f"{i}.rs").write_text(f"fn f{i}() {{}}")
    write_json(tmp_path / "code" / "metadata.json", {"name": "mine"})
    run(tmp_path / "code")
    out = capsys.readouterr().out
    assert "Skipping 1 file" in out and "Read 12 document" in out
    val = sorted(shards.documents("val"))
    monkeypatch.setenv("NANOCHAT_BASE_DIR", str(tmp_path / "other"))
    write_texts(tmp_path / "code" / "meant.jsonl", ["word " * 2000])
    with pytest.raises(SystemExit, match="meant.jsonl, line 1 has no field body"):
        run(tmp_path / "code", "--text-field=body")
    run(base / "base_data_climbmix")
    assert sorted(shards.documents("val")) == val


@pytest.mark.parametrize("has_digests", [True, False])
def test_files_are_known_by_their_contents(tmp_path, capsys, has_digests):
    path = write_texts(tmp_path / "a.jsonl", (prose(i, 1) for i in range(20)))
    run(path)
    if not has_digests:
        stored = shards.read_origin(shards.read_dir())["origin"]
        keys = ("files", "text_field", "max_chars", "max_documents")
        write_json(shards.read_dir() / shards.ORIGIN_FILE, {"origin": {key: stored[key] for key in keys}})
        assert Loader(BYTES, "train", 1, 8).packing == shards.BEST_FIT
    run(path)
    os.utime(path, (0, 0))
    run(path)
    run(shutil.copy(path, tmp_path / "b.jsonl"))
    assert capsys.readouterr().out.count("already in") == 3
    path.write_text(path.read_text().replace("fern", "reed"))
    with pytest.raises(SystemExit, match="other text"):
        run(path)


def test_no_scratch_folder_outlives_a_stopped_import(tmp_path, base, monkeypatch):
    (base / ".import-killed").mkdir(parents=True)
    (tmp_path / "a.json").write_text(json.dumps([prose(i, 1) for i in range(20)]))
    monkeypatch.setattr(importer, "_write_shards", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        run(tmp_path / "a.json")
    assert not list(base.iterdir())
