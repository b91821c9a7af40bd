"""Several prompts, several choices, prefills and log-probabilities, through OpenAI's client."""

import openai
import pytest
import torch
from echo_server import BYTES, SPECIAL, serve_engines
from helpers import random_model, scripted_ar
from pytest import approx

from nanochat.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions
QUESTION = {"role": "user", "content": "Hi"}
MODELS = {name: random_model(name, 265, seq_len=64) for name in ("ar", "block", "diffusion")}
REPLY = [SPECIAL["python_start"], *b"1+2", SPECIAL["python_end"], SPECIAL["output_start"], *b"3", SPECIAL["output_end"]]
REPLY += [*" é, so".encode(), SPECIAL["assistant_end"]]


def wanted_text(tokens):
    return tokens[: tokens.index(SPECIAL["assistant_start"]) + 1] + REPLY


@pytest.fixture(scope="module")
def client():
    engines = [Engine(name, model, BYTES, is_chat=True) for name, model in MODELS.items()]
    engines.append(Engine("base/ar", MODELS["ar"], BYTES, is_chat=False))
    engines.append(Engine("sums", scripted_ar(random_model("ar", 265, seq_len=64), wanted_text), BYTES, is_chat=True))
    with serve_engines(engines) as address:
        yield openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0)


def texts(client, **fields):
    answer = client.completions.create(**{"model": "ar", "max_tokens": 8, "seed": 1} | fields)
    assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
    return [choice.text for choice in answer.choices]


@torch.no_grad()
def next_token_log_probs(name, tokens):
    """(T, V), by one plain causal pass of the network."""
    network = MODELS[name].network
    hidden = network.hidden(torch.tensor([tokens]), network.attention_metadata(len(tokens), causal=True))
    return network.logits(hidden[0]).log_softmax(-1)


@pytest.mark.parametrize("model", MODELS)
def test_a_list_of_prompts_is_each_alone(client, model):
    alone = [text for prompt in ("ab", "c") for text in texts(client, model=model, prompt=prompt, n=2)]
    assert len(set(alone)) == 4
    assert texts(client, model=model, prompt=["ab", "c"], n=2) == alone
    assert texts(client, model=model, prompt=[list(b"ab"), [BYTES.bos, *b"c"]]) == alone[::2]
    assert texts(client, model=model, prompt=list(b"ab")) == alone[:1]


def test_choices_share_no_seed(client):
    assert len({text for seed in (1, 2, -1) for text in texts(client, prompt="a", n=4, seed=seed)}) == 12
    assert len(set(texts(client, prompt=["a"] * 4, seed=None, max_tokens=16, extra_body={"min_tokens": 16}))) == 4


def test_each_choice_of_a_stream_ends_by_itself(client):
    request = {"model": "ar", "messages": [QUESTION], "n": 6, "seed": 1, "max_tokens": 12, "stop": list("abcdefghijkl")}
    whole = client.chat.completions.create(**request)
    assert {choice.finish_reason for choice in whole.choices} == {"stop", "length"}
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert last.usage == whole.usage
    assert whole.usage.prompt_tokens == 6


@pytest.mark.parametrize("model", MODELS)
def test_a_last_reply_is_continued(client, model):
    options = {"model": model, "seed": 1, "max_tokens": 4}
    reply = client.chat.completions.create(messages=[QUESTION, {"role": "assistant", "content": "The"}], **options)
    prompt = [SPECIAL["user_start"], *b"Hi", SPECIAL["user_end"], SPECIAL["assistant_start"], *b"The"]
    assert [reply.choices[0].message.content] == texts(client, prompt=prompt, **options)


def test_a_base_model_says_what_it_dropped(client):
    messages = [{"role": "system", "content": "S"}, QUESTION, {"role": "assistant", "content": "Ho"}, QUESTION]
    response = client.chat.completions.with_raw_response.create(model="base/ar", messages=messages, max_tokens=1)
    assert response.headers["x-dropped-messages"] == "3"


@pytest.mark.parametrize(("model", "mode"), [("ar", None), ("block", "causal"), ("block", "speculative")])
def test_logprobs_are_the_networks_own(client, model, mode):
    options = {"model": model, "seed": 3, "max_tokens": 10, "temperature": 0.7, "extra_body": {"mode": mode}}
    options["extra_body"]["min_tokens"] = 10  # which bans the end tokens, and must not change what is reported
    [choice] = client.chat.completions.create(messages=[QUESTION], logprobs=True, top_logprobs=3, **options).choices
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == choice.message.content
    written = [token for entry in entries for token in entry.bytes]
    assert len(written) == len(entries) == 10  # none is special, so each is its byte

    prompt = [BYTES.bos, SPECIAL["user_start"], *b"Hi", SPECIAL["user_end"], SPECIAL["assistant_start"]]
    expected = next_token_log_probs(model, prompt + written)[len(prompt) - 1 : -1]
    assert [entry.logprob for entry in entries] == approx(expected[range(10), written].tolist(), abs=1e-4)
    top = torch.tensor([[each.logprob for each in entry.top_logprobs] for entry in entries])
    torch.testing.assert_close(top, expected.topk(3).values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["ar", "block"])
def test_echo_scores_the_prompt(client, model):
    tokens = [BYTES.bos, *"né à".encode()]
    expected = next_token_log_probs(model, tokens)[:-1]
    request = {"model": model, "echo": True, "logprobs": 1, "temperature": 0}
    scored, empty = client.completions.create(**request, prompt=["né à", ""], max_tokens=0).choices
    assert (scored.text, scored.finish_reason, empty.logprobs.tokens) == ("né à", "length", [])
    assert scored.logprobs.tokens == ["n", r"bytes:\xc3", r"bytes:\xa9", " ", r"bytes:\xc3", r"bytes:\xa0"]
    assert scored.logprobs.text_offset == [0, 1, 1, 2, 3, 3]
    assert scored.logprobs.token_logprobs == approx(expected[range(6), tokens[1:]].tolist(), abs=1e-4)
    assert [max(top.values()) for top in scored.logprobs.top_logprobs] == approx(expected.amax(-1).tolist(), abs=1e-4)

    [with_bos] = client.completions.create(**request, prompt=[tokens], max_tokens=1).choices
    assert with_bos.logprobs.token_logprobs[:-1] == [None, *scored.logprobs.token_logprobs]


def test_the_entry_that_lm_eval_drops_is_there_when_the_model_ends_the_text(client):
    prompt = [SPECIAL["assistant_start"], *REPLY[:-1]]
    [choice] = client.completions.create(model="sums", prompt=[prompt], echo=True, logprobs=0, max_tokens=1).choices
    assert (choice.finish_reason, choice.logprobs.tokens[len(prompt) :]) == ("stop", [""])
    assert choice.logprobs.token_logprobs[-1] == 0


def test_logprobs_0_scores_only_the_tokens_themselves(client):
    [choice] = client.completions.create(model="ar", prompt="ab", max_tokens=2, logprobs=0, seed=1).choices
    scores = choice.logprobs
    assert scores.top_logprobs == [{token: p} for token, p in zip(scores.tokens, scores.token_logprobs, strict=True)]
    assert (len(scores.tokens), scores.text_offset[0]) == (2, 2)


@pytest.mark.parametrize(
    ("stop", "text"), [(None, "<<1+2=3>> é, so"), (", s", "<<1+2=3>> é"), (", x", "<<1+2=3>> é, so")]
)
def test_the_entries_spell_the_text_with_its_calls_and_without_a_stop_text(client, stop, text):
    request = {"model": "sums", "messages": [QUESTION], "logprobs": True, "stop": stop}
    [choice] = client.chat.completions.create(**request).choices
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == text
    chunks = client.chat.completions.create(**request, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == choice.logprobs.content


@pytest.mark.parametrize(("model", "mode"), [("diffusion", None), ("block", "diffusion"), ("block", "parallel")])
def test_logprobs_that_would_not_be_exact_are_refused(client, model, mode):
    with pytest.raises(openai.BadRequestError, match="exact") as raised:
        client.completions.create(model=model, prompt="a", logprobs=0, extra_body={"mode": mode})
    assert raised.value.param == "logprobs"
