"""The user's conversations: their forms, what is skipped, what is held out, and what a resumed run may count on."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import CPU, random_model

from nanochat.calculator import calculate
from nanochat.common.errors import UserError
from nanochat.data.conversation import render, with_calls
from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import Engine
from nanochat.model.gpt import IGNORE
from nanochat.serve.schemas import checked_messages
from nanochat.train.chat_loader import ChatLoader
from tasks import custom, graded, hub

BYTES = Tokenizer.train([""], 265)
CALL = [{"type": "python", "text": "1+2"}, {"type": "python_output", "text": "3"}, {"type": "text", "text": " So 3."}]


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture
def write(tmp_path):
    def write_lines(records):
        path = tmp_path / "talks.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return [str(path)]

    return write_lines


def loader(conversations, objective="ar"):
    return ChatLoader(conversations, random_model(objective, 265).objective, BYTES, (4, 64), 0, CPU)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("q\n\ni"), reply("4")]},
        {"Messages": [{"Role": "User", "Content": [{"type": "text", "text": "q\n\ni"}]}, reply("4", weight=1)]},
        {"messages": [{"role": "developer", "content": "q"}, user("i"), reply("4", tool_calls=None)]},
        {"messages": [user("q"), user("i"), reply("4")]},
        {"system": "q", "conversations": [{"from": "human", "value": "i"}, {"from": "gpt", "value": "4"}]},
        {"instruction": "q", "input": "i", "output": "4"},
        {"instruction": "q\n\ni", "input": "", "output": 4},
        {"prompt": "q\n\ni", "completion": "4"},
        {"prompt": [user("q\n\ni")], "completion": [reply("4")]},
        [user("q\n\ni"), reply("4")],
    ],
)
def test_every_form_gives_the_same_tokens(write, tmp_path, record):
    (tmp_path / "talks.json").write_text(json.dumps([record, record], indent=2))
    for files in (write([record, record]), [str(tmp_path / "talks.json")]):
        train, _ = custom.sft_mixtures(files, files)
        assert len(train) == 2
        assert render(BYTES, train[0]) == render(BYTES, [user("q\n\ni"), reply("4")])
        assert graded.own(files).problems[0].key == "4"


def test_parquets_nulls_are_absent_fields(tmp_path):
    rows = [{"messages": [user("q"), reply("x", weight=0), user("r"), reply("a")]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "talks.parquet")
    [entry] = custom.read([str(tmp_path / "talks.parquet")]).entries
    assert entry.messages == rows[0]["messages"]


@pytest.mark.parametrize("objective", ["ar", "diffusion", "block"])
def test_a_reply_of_weight_0_is_context_only(write, objective):
    files = write([[user("U"), reply("x<<1+2=3>>x", weight=0), user("U"), reply("aa", weight=1)]])
    train, _ = custom.sft_mixtures(files, files)
    [batch] = next(loader(train, objective))
    assert set(batch.targets[batch.targets != IGNORE].tolist()) == {ord("a"), BYTES.special["assistant_end"]}
    assert ord("x") in batch.inputs


@pytest.mark.parametrize("content", [CALL, "<<1+2=3>> So 3."])
def test_calls_work_as_parts_and_spelled(write, content):
    files = write([[user("q"), reply(content)]])
    train, _ = custom.sft_mixtures(files, files)
    tokens, loss_mask = render(BYTES, train[0])
    assert (tokens, loss_mask) == render(BYTES, [user("q"), reply(CALL)])

    engine = Engine("ar", random_model("ar", 265, seq_len=128), BYTES, is_chat=True)
    written = engine.text(tokens[loss_mask.index(1) : -1])
    task = graded.own(files)
    assert task.check(task.problems[0].key, written)
    assert graded.read_questions(files[0])[0].right_reply == written

    history = checked_messages([{"from": "human", "value": "q"}, reply(content), user("r")])
    request, _ = engine.chat_request(history, 4, engine.sampling())
    assert list(request.prompt[: len(tokens)]) == tokens


@pytest.mark.parametrize("code", ["a << 1 == b >> 1", "a<<1;b=c>>1", "x <<= 1; y >>= 2", "<<name=value>>"])
def test_code_is_not_taken_for_a_call(code):
    assert with_calls(reply(code))["content"] == [{"type": "text", "text": code}]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"chat": []}, "Its fields are: chat"),
        (7, "has no conversation"),
        ({"messages": "hello"}, "must be a list"),
        ({"messages": []}, "no user message"),
        ([{"role": "system", "content": "s"}, reply("a")], "Turn 1 has role 'assistant'"),
        ([user("q"), reply("a"), {"role": "tool", "content": "1"}], "role 'tool'"),
        ([user("q"), reply(None, tool_calls=[{}])], "calls a tool"),
        ([user([{"type": "image_url"}]), reply("a")], "type 'image_url'"),
        ([user("q"), reply(None)], "lacks a role or a content"),
        ([user("q"), reply("a", weight=0.5)], "neither 0 nor 1"),
        ([user("q"), reply("a", weight=0)], "a weight of 1"),
        ([user("q")], "reply"),
    ],
)
def test_what_cannot_be_used_is_skipped_and_counted_unless_it_is_most(write, record, reason):
    good = [user("q"), reply("a")]
    files = write([good, record, good])
    for [note] in (custom.read(files).notes, graded.own(files).notes):
        assert "Skipped 1 of the 3" in note and "line 2: " in note and reason in note
    with pytest.raises(UserError, match="7 of the 8 .* cannot be used:\n  line 2, .* and 2 more"):
        custom.read(write([good] + 7 * [record]))


def greetings(n_hello):
    openings = n_hello * ["Hello"] + (100 - n_hello) * ["Hi"]
    return [[user(text), reply("Hello!"), user(f"{n} + 1?"), reply(n + 1)] for n, text in enumerate(openings)]


@pytest.mark.parametrize(
    "records",
    [
        greetings(90),
        greetings(10),
        greetings(100),
        [[user("A poem?"), reply(f"Poem {n}")] for n in range(100)],
        [[user(f"q{max(n, 60)}"), reply("a")] for n in range(100)],
    ],
)
def test_about_5_percent_are_held_out(write, records):
    train, val = custom.sft_mixtures(write(records), None)
    assert 4 <= len(val) <= 6 and len(train) + len(val) == 100
    assert not any(messages in list(train) for messages in val)


@pytest.mark.parametrize(
    ("right_reply", "written", "is_right"),
    [
        ("#### 1. Mix\nStir well.", "#### 1. Burn it", False),
        ("#### 1. Mix\nStir well.", "#### 1. Mix\n\nStir well.", True),
        ("#### 2024\nA good year.", "#### 2024\nA bad year.", False),
        ("#### 1. Add\n#### 1,000", "#### 1. Sum\n#### 1000.", True),
        ("#### 1", "#### 1. Add\n#### 7", False),
        ("#### 7\nThe answer is: 7", "#### 7", True),
    ],
)
def test_a_markdown_heading_is_not_gsm8ks_mark(right_reply, written, is_right):
    assert graded.is_same_answer(right_reply, written) == is_right


def test_the_calculator_drops_only_thousands_commas():
    expected = {"'a,b,c'.count(',')": "2", "'1,000'.count(',')": "1", "1,234,567+1,000.5": "1235567.5"}
    expected |= dict.fromkeys(["1,5*2", "1,5000", "0,500*2", "1234,567", "1.5,000", "1,000,00", "(1,2)"])
    assert {expression: calculate(expression) for expression in expected} == expected


def test_a_data_set_is_kept_only_in_the_base_directory(base, tmp_path, monkeypatch):
    import datasets

    rows = [{"messages": [user(f"q{n}")]} for n in range(30)]
    source = tmp_path / "source"
    source.mkdir()
    pq.write_table(pa.Table.from_pylist(rows[:20]), source / "train-0.parquet")
    pq.write_table(pa.Table.from_pylist(rows[20:]), source / "train-1.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    assert hub.read_table(str(source), "default", "train").to_pylist() == rows
    assert not any(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file())


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"version": 1, "data": rows}])
def test_rows_in_an_array_or_a_wrapper_are_each_a_conversation(tmp_path, name, wrap):
    talks = [[{"role": "user", "content": "Who?"}, {"role": "assistant", "content": reply}] for reply in "abc"]
    (tmp_path / name).write_text(json.dumps(wrap([{"messages": talks[0]}, *talks[1:]])))
    reading = custom.read([str(tmp_path / name)])
    assert [entry.messages for entry in reading.entries] == talks and not reading.notes
