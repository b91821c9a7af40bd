"""The tokenizer, the loader, imports and the demo's world."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import pickle
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiktoken

from nanochat.common.errors import UserError
from nanochat.common.files import json_digest, write_jsonl
from nanochat.data import importer, pieces, shards, world, world_tasks
from nanochat.data.loader import Loader, Position
from nanochat.data.pieces import cut
from nanochat.data.tokenizer import SPLIT_PATTERN, Tokenizer, tokenizer_path
from scripts import data_import, tok_eval, tok_train

BYTES = Tokenizer.train([""], 265)


def write_shards(folder, *texts, group_size=2):
    folder.mkdir(parents=True)
    for index, documents in enumerate(texts):
        pq.write_table(pa.table({"text": documents}), folder / shards.shard_name(index), row_group_size=group_size)


def imported():
    """(training, validation) texts."""
    return list(shards.documents("train")), list(shards.documents("val"))


def all_imported():
    train, val = imported()
    return train + val


def random_text(rng, length):
    return "".join(
        rng.choices(["a", "Th", "7", " ", " ", "\n", "\n\n", ". ", "é", "語", "🌍", "<|bos|>", "'s"], k=length)
    )


def test_one_split_pattern_from_training_to_use():
    Tokenizer.train(["1234567 " * 500], 300).save()
    tokenizer = Tokenizer.load()
    assert tokenizer.encoding._pat_str == SPLIT_PATTERN
    assert [tokenizer.decode([token]) for token in tokenizer.encode("1234567")] == ["12", "34", "56", "7"]
    assert max(sum(map(str.isdigit, tokenizer.decode([token]))) for token in range(tokenizer.vocab_size)) == 2


def test_text_round_trips_and_its_bytes_add_up():
    rng = random.Random(0)
    tokenizer = Tokenizer.train([random_text(rng, 3000).replace("🌍", "")], 320)
    assert len(tokenizer.encode("🌍")) > 1 and tokenizer.token_bytes[0x80] == 1
    for text in (random_text(rng, length) for length in range(200)):
        tokens = tokenizer.encode_document(text)
        assert tokenizer.decode(tokens[1:]) == text and tokenizer.token_bytes[tokens].sum() == len(text.encode())
        assert not set(tokens[1:]) & set(tokenizer.special.values())


def test_loading_a_tokenizer_calls_nothing(base):
    class Maker:
        def __reduce__(self):
            return open, (str(base / "made"), "w")

    tokenizer_path().parent.mkdir(parents=True)
    tokenizer_path().write_bytes(pickle.dumps(Maker()))
    with pytest.raises(UserError, match="not a nanochat tokenizer"):
        Tokenizer.load()
    assert not (base / "made").exists()


def test_tok_train_reads_through_the_document_that_passes_the_limit():
    write_shards(shards.write_dir(), ["a" * 9, "b" * 3, "c" * 9, "d"], ["val"])
    assert list(tok_train.training_text(max_chars=8, doc_cap=5)) == ["aaaaa", "bbb", "ccccc"]


def test_tok_eval_shows_the_peers_it_can_get(small, monkeypatch, capsys):
    def get_encoding(name):
        if name != "gpt2":
            raise ConnectionError
        return BYTES.encoding

    monkeypatch.setattr(tiktoken, "get_encoding", get_encoding)
    tok_eval.main([])
    out = capsys.readouterr().out
    [(_, ours, peer)] = (line.split() for line in out.splitlines() if line.startswith("val"))
    assert float(ours) > 2 and peer == "1.00" and "cl100k_base is left out" in out


@pytest.mark.parametrize("seed", range(3))
def test_packing_is_best_fit(seed):
    rng = random.Random(seed)
    texts = [chr(65 + i % 50) * rng.randint(0, 45) for i in range(1500)]
    write_shards(shards.write_dir(), texts, ["val"], group_size=128)
    chunks = itertools.cycle([texts[i : i + 128] for i in range(0, 1500, 128)])
    pool = []

    def expected_row():
        row = []
        while len(row) < 32:
            space = 32 - len(row)
            while len(pool) < 1000:
                pool.extend(BYTES.encode_document(text) for text in next(chunks))
            fitting = [document for document in pool if len(document) <= space]
            document = max(fitting, key=len) if fitting else min(pool, key=len)
            pool.remove(document)
            row += document[:space]
        return row

    loader = Loader(BYTES, "train", 3, 31)
    for _ in range(60):
        assert next(loader).tolist() == [expected_row() for _ in range(3)]


def test_later_epochs_start_at_the_first_shard(base):
    write_shards(base / "base_data", list("abcd"), list("efgh"), ["val"])  # nanochat's older folder name
    loader = Loader(BYTES, "train", 1, 8, after=Position(1, 0, 1))
    read = [("".join(loader._read_chunk()), loader.position.epoch) for _ in range(7)]
    assert read == [("gh", 1), ("ab", 2), ("cd", 2), ("ef", 2), ("gh", 2), ("ab", 3), ("cd", 3)]


def test_no_rank_waits_forever():
    write_shards(shards.write_dir(), list("abcd"), ["val"])
    with pytest.raises(UserError, match="row groups for 2 of the 3 ranks"):
        Loader(BYTES, "train", 1, 8, rank=0, world_size=3)
    shards.all_paths()[0].write_bytes(b"PAR1 and no more")
    with pytest.raises(UserError, match="is damaged"):
        Loader(BYTES, "train", 1, 8)
    shards.all_paths()[0].unlink()
    with pytest.raises(UserError, match="needs at least 2"):
        Loader(BYTES, "train", 1, 8)


def test_cutting_loses_only_white_space():
    rng = random.Random(0)
    for _ in range(300):
        text = random_text(rng, rng.randint(0, 200))
        limit = rng.randint(1, 60)
        pieces = list(cut(text, limit))
        assert "".join("".join(pieces).split()) == "".join(text.split())
        assert all(piece.strip() and len(piece) <= limit for piece in pieces)
    assert list(cut("One. Two.\n\nSix\n\nTen. Eleven twelve", 15)) == [
        "One. Two.\n\nSix",
        "Ten.",
        "Eleven twelve",
    ]


def test_a_few_text_files_give_disjoint_splits_with_nothing_lost(tmp_path, capsys):
    paragraphs = [[f"Paragraph {i} of book {book}." for i in range(40)] for book in range(3)]
    (tmp_path / "books").mkdir()
    for book, texts in enumerate(paragraphs):  # as Windows saves them
        (tmp_path / "books" / f"{book}.TXT").write_text("\n\n".join(texts), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "books" / "cover.png").touch()
    data_import.main([str(tmp_path / "books"), "--max-chars=30"])
    train, val = imported()
    assert val and sorted(train + val) == sorted(itertools.chain(*paragraphs)) and train != sorted(train)
    assert "Skipping 1 file" in capsys.readouterr().out
    assert next(Loader(BYTES, "val", 1, 8, rank=7, world_size=8)).shape == (1, 9)


def test_every_format_and_every_way_of_saving_it_gives_the_same_shards(tmp_path, monkeypatch):
    texts = [f'Número {i}, "quoted";\ttabbed\t\nand a second line' for i in range(40)]
    rows = [{"id": i, "Text": text} for i, text in enumerate(texts)]

    def table(separator):
        out = io.StringIO()
        writer = csv.DictWriter(out, ["id", "Text"], delimiter=separator, lineterminator="\n\n")
        writer.writeheader()
        writer.writerows(rows)
        return out.getvalue()

    files = {"jsonl": "\n\n".join(map(json.dumps, rows)), "json": json.dumps(rows, indent=1), "csv": table(",")}
    files |= {"tsv": table("\t"), "lines.JSON": "\n".join(map(json.dumps, rows))}
    packers = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    packers[".zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for (kind, text), (suffix, pack) in zip(files.items(), packers.items(), strict=True):
        as_windows_saves_it = b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
        (tmp_path / f"a.{kind}").write_bytes(as_windows_saves_it)
        (tmp_path / f"a.{kind}{suffix}").write_bytes(pack(as_windows_saves_it))
    results = set()
    for path in list(tmp_path.glob("a.*")):
        monkeypatch.setenv("NANOCHAT_BASE_DIR", str(tmp_path / f"base-{path.name}"))
        importer.import_sources([path], "text", 100, None)
        assert sorted(all_imported()) == sorted(texts), path
        results.add(tuple(path.read_bytes() for path in shards.all_paths()))
    assert len(results) == 1


def test_a_data_set_is_streamed_and_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    (tmp_path / "set").mkdir()
    bodies = [""] + [f"Row {i}" for i in range(1, 90)]
    write_jsonl(tmp_path / "set" / "train.jsonl", ({"body": body} for body in bodies))
    with pytest.raises(SystemExit, match="row 1 has no field text. It has: body"):
        data_import.main([f"hf:{tmp_path / 'set'}"])
    data_import.main([f"hf:{tmp_path / 'set'}", "--text-field=body", "--max-documents=50"])
    assert sorted(all_imported()) == sorted(f"Row {i}" for i in range(1, 50))
    out = capsys.readouterr().out
    assert "50 document(s), and skipped 1" in out and "node: an estimated" in out and "epochs of AR" in out


def test_a_book_beside_many_notes_is_trained_on_whole():
    book = [f"Paragraph {i} of the book." for i in range(900)]
    notes = [f"Note {i} begins.\n\nNote {i} ends." for i in range(60)]
    assert importer.import_documents(["\n\n".join(book), *notes], 27, {}).whole_documents
    train, val = imported()
    assert set(book) < set(train)
    notes_in_val = {text.split()[1] for text in val}
    notes_in_train = {text.split()[1] for text in train if "Note" in text}
    assert not notes_in_val & notes_in_train


def test_memory_stays_level_at_ten_times_the_text(tmp_path, monkeypatch):
    for name, value in {"BUCKETS": 4, "BUCKET_BYTES": 2**16, "KEYS": 2**12}.items():
        monkeypatch.setattr(pieces, name, value)
    monkeypatch.setattr(importer, "ROW_GROUPS", 10**4)
    peaks = []
    for count in (300, 3000):
        monkeypatch.setenv("NANOCHAT_BASE_DIR", str(tmp_path / str(count)))
        tracemalloc.start()
        importer.import_documents((f"{i} " + "word " * 200 for i in range(count)), 2000, {})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert sorted(int(text.split()[0]) for text in all_imported()) == list(range(count))
    assert peaks[1] < 1.5 * peaks[0] < 1_000_000


def test_a_document_and_its_copies_stay_on_one_side(tmp_path):
    lines = [json.dumps({"Body": f"Start of {i % 400}\n\nEnd of {i % 400}"}) for i in range(800)]
    (tmp_path / "a.jsonl").write_text("\n\n".join([*lines, '{"Body": null}']))
    with pytest.raises(SystemExit, match="line 1 has no field text. It has: Body. Name one with --text-field"):
        data_import.main([str(tmp_path / "a.jsonl")])
    data_import.main([str(tmp_path / "a.jsonl"), "--text-field=body", "--max-chars=15"])
    train, val = ({text.split()[-1] for text in texts} for texts in imported())
    assert val and not train & val and len(all_imported()) == 1600


def test_shards_keep_their_split_and_are_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "SHARD_CHARS", 4)
    write_shards(tmp_path / "mine", ["aa", "bb", "cc"], ["dd", "ee", "vv"], ["vv", "ww", "xx"])
    data_import.main([str(tmp_path / "mine")])
    before = imported()
    assert list(map(sorted, before)) == [["aa", "bb", "cc", "dd", "ee"], ["vv", "ww", "xx"]]
    assert len(shards.all_paths()) == 4
    data_import.main([str(tmp_path / "mine")])
    with pytest.raises(SystemExit, match="never overwritten"):
        data_import.main([str(tmp_path / "mine"), "--max-chars=1"])
    assert imported() == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": 3}', "line 1: text holds int"),
        ("a.jsonl", b"[1]", r"line 1 \(item 1\) is not an object"),
        ("a.txt", "café".encode("latin-1"), "Save it as UTF-8"),
        ("a.txt", "cafe".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.txt", b"Too short.", "too little text"),
        ("a.txt", b"", "too little text"),
        ("a.parquet", b"PAR1", "not a whole parquet file"),
        ("a.docx", b"", "Convert it"),
        ("a.txt", b"ok\n\nca\xe9", "line 3 is not UTF-8"),
        ("a.txt.gz", b"plain", "cannot be read"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-9], "cannot be read"),
        ("a.json", b'[{"text": "a"},\n{"text": ', "line 2 is not JSON"),
        ("a.json", b'{"data": [{"body": "a"}]}', "no field text. It has: body"),
        ("a.csv", b"id;body\n1;text", "line 1 has no field text. It has: id, body"),
        ("a.csv", b"id,text\n1,a\n2,b, c", "line 3 has 3 column"),
        ("a.csv", b'text\n"open\nmore', "line 3: unexpected end"),
        ("a.csv", b"text,text\na,b", "more than one field"),
        ("a.tsv", b"id\ttext\n1\ta\n2\tb\tc", "line 3 has 3 column.* has tabs"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "line 2 is not JSON"),
        pytest.param("a.jsonl", b"[" * 100_000 + b"]" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_gets_a_message_and_leaves_nothing(tmp_path, base, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        data_import.main([str(tmp_path / name)])
    assert not list(base.glob("*"))


def test_the_demos_documents_keep_the_digest_that_base_directories_know_them_by():
    assert json_digest(list(world.documents(2000, seed=0))).startswith("c1caf192eb93dc68")


def test_the_demos_tasks_are_held_out_from_its_text():
    assert list(world.documents(50, seed=3)) == list(world.documents(50, seed=3)) != list(world.documents(50, seed=4))
    text = " " + " ".join(set(world.documents(60_000, seed=0)))
    tasks = world_tasks.make_tasks(seed=0)
    assert {task.kind for task in tasks.values()} == {"multiple_choice", "schema", "language_modeling"}
    for task in tasks.values():
        for item in task.items:
            prompt = item.get("query") or item.get("context") or item["context_options"][item["gold"]]
            assert f" {prompt} " not in text, prompt
    assert all((f" {line.text}" in text) != line.held_out for line in world.lines())
