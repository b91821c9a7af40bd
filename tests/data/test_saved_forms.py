"""Tables, JSON and conversations in the forms that are easily taken for something else."""

import json

import pytest

from nanochat.common.errors import UserError
from nanochat.data import importer, readers
from tasks import custom


def read(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    return list(readers.read_documents(tmp_path / name, "text"))


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.csv", "Text\nid,text\n1,a\n", ["a"]),
        ("a.csv", "Text,,\n\nid,text,note\n1,a,b\n", ["a"]),
        ("a.tsv", "Text\n\ttext\n0\ta\n", ["a"]),
        ("a.tsv", "text\t\na\t\n", ["a"]),
        ("a.csv", "Exported Monday, January 5, 2024\nid,text\n1,a\n", ["a"]),
        ("a.csv", "Stories, January\ntext\na\n", ["a"]),
        ("a.csv", "id,text\n1,text\n2,b\n", ["text", "b"]),
        ("a.csv", "```csv\ntext\na\n```\n", ["a"]),
        ("a.csv", "id,text\n" + "1,a\n" * 30 + '2, "b, c"\n', ["a"] * 30 + ["b, c"]),
        ("a.csv", 'id,text\n1,"He said, ""Go"""\n2,  a\n', ['He said, "Go"', "  a"]),
        ("a.tsv", 'id\ttext\n1\t"a\tb\nc"\n2\td\n', ["a\tb\nc", "d"]),
        ("a.jsonl", '["a", "b"]', ["a", "b"]),
        ("a.jsonl", '{"text": "a", "items": [{"text": "x"}]}\n{"text": "b", "items": []}', ["a", "b"]),
        ("a.json", '{"text": "a", "data": [1, 2], "segments": [{"text": "x"}]}', ["a"]),
    ],
)
def test_a_clear_file_is_read(tmp_path, name, content, documents):
    assert read(tmp_path, name, content) == documents


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,type,body\n1,text,a\n2,image,b\n", "line 1 has no field text. It has: id, type, body"),
        ("a.csv", "id, type\n1, text\n2, image\n", "line 1 has no field text"),
        ("a.tsv", 'text\tid\n"a\tb\nc"\t1\n', "line 3 ends a quoted text.*CSV or JSONL"),
        ("a.json", '{"text": "Title", "data": [{"text": "a"}]}', "more texts under data. Remove or rename"),
        ("a.json", '["id1", "a"]\n["id2", "b"]', "line 2 .* is not an object"),
        ("a.json", '{"data": [\n{"text": "a"},\n{"text": b}\n]}', "is not JSON.*on line 3"),
        ("a.txt", "a\nb\0", "line 2 has NUL"),
    ],
)
def test_an_unclear_file_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_lists_of_labels_in_a_folder_are_strays_unless_they_are_named(tmp_path):
    folder = tmp_path / "texts"
    folder.mkdir()
    (folder / "short.jsonl").write_text('{"text": "a"}')
    (folder / "texts.json").write_text(json.dumps(["Hi", "The boats came in at dawn, and the nets were all full."]))
    (folder / "labels.json").write_text('["pos", "neg"]')
    (folder / "splits.json").write_text('{"train": ["a.txt"], "test": ["b.txt"]}')
    (folder / "video.ts").write_bytes(b"G@\0\xff")

    def strays(*paths):
        names = list(map(str, paths))
        sources, _ = importer.list_sources(names)
        return {path.name for path in importer.find_strays(sources, names, "text")}

    assert strays(folder) == {"labels.json", "splits.json", "video.ts"}
    assert strays(folder, folder / "labels.json") == {"splits.json", "video.ts"}


def talk(number):
    return [{"role": "user", "content": f"q{number}"}, {"role": "assistant", "content": f"a{number}"}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("values", [[talk(1), talk(2)], [[talk(1), talk(2)]], [[{"messages": talk(1)}], talk(2)]])
def test_lists_of_messages_are_read_whatever_the_extension_and_layout(tmp_path, name, indent, values):
    (tmp_path / name).write_text("\n".join(json.dumps(value, indent=indent) for value in values))
    reading = custom.read([str(tmp_path / name)])
    assert [entry.messages for entry in reading.entries] == [talk(1), talk(2)]
    assert not reading.notes


def test_a_damaged_or_empty_list_counts_as_one_skipped_conversation(tmp_path):
    rows = [talk(1), [None, *talk(2)], [], talk(3)]
    (tmp_path / "a.json").write_text("\n".join(map(json.dumps, rows)))
    [note] = custom.read([str(tmp_path / "a.json")]).notes
    assert "Skipped 2 of the 4" in note and "line 2:" in note and "line 3:" in note


def test_a_spreadsheets_spelling_of_a_row_is_understood(tmp_path):
    messages = [{"role": " user ", "content": "q"}, {"role": "assistant", "content": "a", "weight": "0"}, *talk(1)]
    rows = [{"messages": messages}, {"conversation": "c17", "prompt": "q2", "completion": "a2"}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    first, second = custom.read([str(tmp_path / "a.json")]).entries
    assert first.messages[1] == {"role": "assistant", "content": "a", "weight": 0}
    assert second.messages == talk(2)
