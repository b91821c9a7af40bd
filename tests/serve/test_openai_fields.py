"""The API against the types of the `openai` package: every field is applied, asks for nothing, or is refused."""

import json
import typing

import httpx
import openai
import pytest
from echo_server import BYTES, serve, serve_engines
from helpers import random_model
from openai.types import Completion, Model, chat, completion_create_params

from nanochat.engine import Engine

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
QUESTION = {"role": "user", "content": "Hi"}
PLAIN = {
    CHAT: {"messages": [QUESTION], "seed": 1, "max_tokens": 6},
    TEXT: {"prompt": "Hi", "seed": 1, "max_tokens": 6},
}
TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"name": "f", "arguments": "{}"}
BREAKPOINT = {"mode": "explicit"}

# A value of each field that changes the answer,
APPLIED = {
    "echo": True,
    "logprobs": True,
    "max_completion_tokens": 2,
    "max_tokens": 2,
    "messages": [{"role": "user", "content": "Another"}],
    "model": "block",
    "n": 2,
    "prompt": "Another",
    "seed": 2,
    "stop": [chr(code) for code in range(63, 127)],
    "stream": True,
    "stream_options": {"include_usage": True},
    "suffix": "end",
    "temperature": 0,
    "top_logprobs": 2,
    "top_p": 0.01,
}
NEEDS = {"top_logprobs": {"logprobs": True}, "stream_options": {"stream": True}, "suffix": {"model": "block"}}
# one that leaves it as it is,
ACCEPTED = {
    "best_of": 1,
    "frequency_penalty": 0.0,
    "function_call": "auto",
    "functions": [],
    "logit_bias": {},
    "metadata": {"run": "7"},
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "prompt_cache_key": "key",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "none",
    "response_format": {"type": "text"},
    "safety_identifier": "someone",
    "service_tier": "auto",
    "store": False,
    "tool_choice": "none",
    "tools": [],
    "user": "someone",
    "verbosity": "medium",
}
# and one that is refused.
REFUSED = {
    "audio": {"format": "wav", "voice": "alloy"},
    "best_of": 3,
    "frequency_penalty": 0.5,
    "function_call": {"name": "f"},
    "functions": [{"name": "f"}],
    "logit_bias": {"5": 1},
    "modalities": ["text", "audio"],
    "moderation": {"model": "m"},
    "prediction": {"type": "content", "content": "a"},
    "presence_penalty": 0.5,
    "reasoning_effort": "high",
    "response_format": {"type": "json_object"},
    "service_tier": "priority",
    "store": True,
    "tool_choice": "required",
    "tools": [TOOL],
    "verbosity": "low",
    "web_search_options": {},
}


def fields_of(typed_dict):
    return sorted(typing.get_type_hints(typed_dict))


def kinds_of(union, key):
    """The union's TypedDicts, each by the one value that it allows for this key."""
    return {typing.get_args(typing.get_type_hints(kind)[key])[0]: kind for kind in typing.get_args(union)}


@pytest.fixture(scope="module")
def http():
    engines = [Engine(name, random_model(name, 265, seq_len=64), BYTES, is_chat=True) for name in ("ar", "block")]
    engines.append(Engine("base/ar@7", engines[0].model, BYTES, is_chat=False))
    with serve_engines(engines) as address, httpx.Client(base_url=address, trust_env=False) as client:
        yield client


def answer(http, path, **fields):
    """What of it depends on the request, after the package's own models have checked it."""
    response = http.post(path, json=PLAIN[path] | fields)
    assert response.status_code == 200, response.text
    if not fields.get("stream"):
        whole = (chat.ChatCompletion if path == CHAT else Completion).model_validate(response.json(), strict=True)
        return whole.model_dump(include={"model", "choices", "usage"}, exclude_unset=True)
    *events, done = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert done == "[DONE]"
    chunks = [json.loads(event) for event in events]
    for chunk in chunks:
        if path == TEXT:  # OpenAI too sends null until the end, which its own type does not allow
            chunk["choices"] = [each | {"finish_reason": each["finish_reason"] or "stop"} for each in chunk["choices"]]
        (chat.ChatCompletionChunk if path == CHAT else Completion).model_validate(chunk, strict=True)
    return {"last choices": len(chunks[-1]["choices"]), "usage": chunks[-1].get("usage")}


def refusal(http, path, **fields):
    """(status, param, code)"""
    response = http.post(path, json=PLAIN[path] | fields)
    error = openai.types.ErrorObject.model_validate(response.json()["error"], strict=True)
    return response.status_code, error.param, error.code


@pytest.mark.parametrize(
    ("path", "name"),
    [(CHAT, name) for name in fields_of(chat.completion_create_params.CompletionCreateParamsStreaming)]
    + [(TEXT, name) for name in fields_of(completion_create_params.CompletionCreateParamsStreaming)],
)
def test_every_field_of_a_request(http, path, name):
    assert name in APPLIED | ACCEPTED | REFUSED
    needed = NEEDS.get(name, {})
    plain = answer(http, path, **needed)
    if name in APPLIED:
        assert answer(http, path, **needed, **{name: APPLIED[name]}) != plain
    if name in ACCEPTED:
        assert answer(http, path, **{name: ACCEPTED[name]}) == plain
    if name in REFUSED:
        assert refusal(http, path, **{name: REFUSED[name]}) == (400, name, "unsupported_parameter")
    if name not in PLAIN[path]:
        assert answer(http, path, **needed, **{name: None}) == plain


def test_every_field_of_the_stream_options(http):
    assert fields_of(chat.ChatCompletionStreamOptionsParam) == ["include_obfuscation", "include_usage"]
    options = {"include_usage": True, "include_obfuscation": False}
    assert answer(http, CHAT, stream=True, stream_options=options)["usage"] == answer(http, CHAT)["usage"]
    _, param, _ = refusal(http, CHAT, stream=True, stream_options={"include_obfuscation": True})
    assert param == "stream_options.include_obfuscation"


@pytest.mark.parametrize(("role", "kind"), kinds_of(chat.ChatCompletionMessageParam, "role").items())
def test_every_field_of_a_message(http, role, kind):
    def history(**fields):
        return [QUESTION, {"role": role, "content": "a", **fields}, QUESTION]

    if role in ("tool", "function"):
        assert refusal(http, CHAT, messages=history(tool_call_id="1"))[:2] == (400, "messages[1].role")
        return
    plain = answer(http, CHAT, messages=history())
    assert plain != answer(http, CHAT, messages=history(content="a longer one"))
    refused = {"audio": {"id": "1"}, "function_call": CALL, "refusal": "No.", "tool_calls": [{"function": CALL}]}
    for name in set(fields_of(kind)) - {"role", "content"}:
        assert answer(http, CHAT, messages=history(**{name: "Ana" if name == "name" else None})) == plain
        if name != "name":
            assert refusal(http, CHAT, messages=history(**{name: refused[name]}))[:2] == (400, f"messages[1].{name}")
    assert refusal(http, CHAT, messages=history(contnet="b")) == (400, "messages[1].contnet", "unknown_parameter")


def test_every_kind_of_part(http):
    kinds = kinds_of(chat.ChatCompletionContentPartParam, "type")
    kinds |= kinds_of(chat.chat_completion_assistant_message_param.ContentArrayOfContentPart, "type")
    text = {"type": "text", "text": "Hi", "prompt_cache_breakpoint": BREAKPOINT}
    assert fields_of(kinds.pop("text")) == sorted(text)
    assert answer(http, CHAT, messages=[{"role": "user", "content": [text]}]) == answer(http, CHAT)
    for kind in kinds:
        body = {"messages": [{"role": "user", "content": [text, {"type": kind, kind: {}}]}]}
        error = http.post(CHAT, json=body).json()["error"]
        assert error["param"] == "messages[0].content"
        assert f"of type '{kind}'. The models read only text" in error["message"]


def test_what_front_ends_send_when_nothing_is_set(http):
    neutral = {"min_p": 0, "repetition_penalty": 1.0, "repeat_penalty": 1, "repeat_last_n": 64, "typical_p": 1}
    neutral |= {"mirostat": 0, "mirostat_tau": 5, "cache_prompt": True, "keep_alive": "5m", "n": 1, "logprobs": False}
    neutral |= {"stop": [f"<|stop_{number}|>" for number in range(12)], "top_p": 1, "anything": None}
    for path in (CHAT, TEXT):
        assert answer(http, path, **neutral) == answer(http, path)
        assert answer(http, path, top_k=-1) == answer(http, path, top_k=0)
    nanochats_page = {"messages": [QUESTION], "temperature": 0.8, "top_k": 50, "max_tokens": 512}
    assert http.post("/chat/completions", json=nanochats_page).text.endswith('{"done": true}\n\n')


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (CHAT, {"stpes": 4}, (400, "stpes", "unknown_parameter")),
        (CHAT, {"repetition_penalty": 1.8}, (400, "repetition_penalty", "unsupported_parameter")),
        (TEXT, {"min_p": 0.5}, (400, "min_p", "unsupported_parameter")),
        (CHAT, {"model": "gpt-4o"}, (404, "model", "model_not_found")),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 99}]}, (400, "messages", "context_length_exceeded")),
        (TEXT, {"prompt": ["a", "a" * 40_000]}, (400, "prompt", "context_length_exceeded")),
        (TEXT, {"prompt": [5, 265]}, (400, "prompt", "invalid_value")),
        (TEXT, {"prompt": [[-1]]}, (400, "prompt", "invalid_value")),
        (TEXT, {"prompt": []}, (400, "prompt", "invalid_value")),
        (TEXT, {"prompt": ["a", 5]}, (422, "prompt", "invalid_type")),
        (TEXT, {"prompt": ["a"] * 11, "n": 3}, (400, "prompt", "invalid_value")),
        (CHAT, {"n": 33}, (400, "n", "invalid_value")),
        (CHAT, {"top_p": 2}, (400, "top_p", "invalid_value")),
        (CHAT, {"steps": 2}, (400, "steps", "invalid_value")),
        (CHAT, {"model": "block", "mode": "causal", "order": "entropy"}, (400, "order", "invalid_value")),
        (CHAT, {"max_completion_tokens": 0}, (400, "max_completion_tokens", "invalid_value")),
        (CHAT, {"max_tokens": 999, "min_tokens": 65}, (400, "min_tokens", "invalid_value")),
        (CHAT, {"top_logprobs": 2}, (400, "top_logprobs", "invalid_value")),
        (TEXT, {"logprobs": 21}, (400, "logprobs", "invalid_value")),
        (TEXT, {"suffix": "a"}, (400, "suffix", "invalid_value")),
        (TEXT, {"model": "block", "suffix": "a", "echo": True}, (400, "echo", "unsupported_parameter")),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_names_the_field_and_the_cause(http, path, fields, expected):
    assert refusal(http, path, **fields) == expected


@pytest.mark.parametrize("asked", [32000, -1])
def test_a_response_is_no_longer_than_the_context(http, asked):
    whole = answer(http, CHAT, max_tokens=asked, min_tokens=64)
    assert (whole["usage"]["completion_tokens"], whole["choices"][0]["finish_reason"]) == (64, "length")


def test_one_model_is_found_by_its_id(http):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused")
    for listed in http.get("/v1/models").json()["data"]:
        assert client.models.retrieve(listed["id"]) == Model.model_validate(listed, strict=True)
        assert http.get(f"/v1/models/{listed['id']}").json() == listed
    assert [client.models.retrieve(name).id for name in ("sft/ar", "ar@7")] == ["ar", "base/ar@7"]
    with pytest.raises(openai.NotFoundError) as raised:
        client.models.retrieve("sft/ar@7")
    assert raised.value.code == "model_not_found"


def test_a_wrong_key_and_a_failure_reach_the_client():
    def fail(tokens):
        raise RuntimeError("out of memory in /a/private/path")

    with serve(api_key="secret") as server:
        client = openai.OpenAI(base_url=f"{server.address}/v1", api_key="wrong", max_retries=0)
        with pytest.raises(openai.AuthenticationError) as wrong_key:
            client.models.list()
        assert wrong_key.value.code == "invalid_api_key"

        client.api_key = "secret"
        working = server.diffusion.probabilities
        server.diffusion.probabilities = fail
        for stream in (True, False):
            with pytest.raises(openai.APIError, match="The server failed") as failure:
                list(client.chat.completions.create(model="diffusion", messages=[QUESTION], stream=stream))
            assert failure.value.code == "server_error"
            assert "private" not in str(failure.value.body)
        server.diffusion.probabilities = working
        assert client.chat.completions.create(model="diffusion", messages=[QUESTION]).choices[0].message.content == "Hi"


def test_a_full_queue_is_a_rate_limit():
    slow = {"role": "user", "content": "slow" * 90}
    with serve(batch_size=1, queue_size=0) as server:
        client = openai.OpenAI(base_url=f"{server.address}/v1", api_key="unused", max_retries=0)
        running = client.chat.completions.create(model="diffusion", messages=[slow], stream=True)
        with running, pytest.raises(openai.RateLimitError) as raised:
            client.chat.completions.create(model="diffusion", messages=[QUESTION])
        assert raised.value.code == "rate_limit_exceeded"
