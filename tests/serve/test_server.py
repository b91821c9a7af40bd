"""The HTTP API, through real clients."""

import asyncio
import json
import time

import httpx
import openai
import pytest
from echo_server import serve

from nanochat.serve import server as server_module
from nanochat.serve.streaming import event_stream
from scripts import chat_web


@pytest.fixture(scope="module")
def server():
    with serve() as running:
        yield running


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.address, timeout=30, trust_env=False) as client:
        yield client


def say(text, **more):
    return {"messages": [{"role": "user", "content": text}], **more}


def events(response):
    return [json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if line]


def wait_until_idle(http):
    for _ in range(200):
        if http.get("/stats").json()["requests"] == 0:
            return
        time.sleep(0.02)
    raise AssertionError("the server is still busy")


def test_nanochats_endpoints(http):
    assert http.get("/health").json() == {"status": "ok", "ready": True, "num_gpus": 1, "available_workers": 1}
    assert http.get("/stats").json()["workers"] == [{"gpu_id": 0, "device": "cpu"}]
    assert http.get("/logo.svg").headers["content-type"] == "image/svg+xml"
    assert "default-src 'self'" in http.get("/").headers["content-security-policy"]
    assert [http.get(path).headers["cache-control"] for path in ("/", "/static/logo.svg")] == ["no-cache"] * 2
    body = say("naïve 🌍 text that spans several blocks")
    body["messages"].insert(0, {"role": "system", "content": "slow"})  # or its passes would be sent together
    response = http.post("/chat/completions", json=body)
    *tokens, done = events(response)
    assert response.headers["content-type"].startswith("text/event-stream") and done == {"done": True}
    assert "".join(event["token"] for event in tokens) == "slow\n\nnaïve 🌍 text that spans several blocks"
    assert len(tokens) > 2 and {event["gpu"] for event in tokens} == {0}


@pytest.mark.parametrize("model", ["diffusion", "ar"])
@pytest.mark.parametrize(
    ("options", "text", "finish", "tokens"),
    [
        ({}, "one 🌍 two, three and four", "stop", 28),
        ({"stop": [", t"]}, "one 🌍 two", "stop", 15),
        ({"max_completion_tokens": 3}, "one", "length", 3),
        ({"max_tokens": 6}, "one �", "length", 6),
    ],
)
def test_the_openai_client_streaming_and_not(server, model, options, text, finish, tokens):
    client = openai.OpenAI(base_url=f"{server.address}/v1", api_key="unused")
    request = {"model": model, **say([{"type": "text", "text": "one 🌍 two, three and four"}]), **options}
    whole = client.chat.completions.create(**request)
    *chunks, usage = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].message.content == "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == finish
    assert whole.usage == usage.usage and (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (32, tokens)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_client_lists_models_and_infills(server):
    client = openai.OpenAI(base_url=f"{server.address}/v1", api_key="unused")
    assert [model.id for model in client.models.list()] == ["diffusion", "ar", "base/diffusion"]
    request = {
        "model": "base/diffusion",
        "prompt": "ab",
        "suffix": "yz",
        "max_tokens": 3,
        "extra_body": {"min_tokens": 3},
    }
    assert client.completions.create(**request).choices[0].text == "###" and server.diffusion.inputs[-1][-2:] == list(
        b"yz"
    )
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == "###"
    with pytest.raises(openai.BadRequestError, match="cannot fill a gap"):
        client.completions.create(**request | {"model": "ar"})
    with pytest.raises(openai.NotFoundError, match="Did you mean diffusion"):
        client.completions.create(**request | {"model": "difusion"})


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/chat/completions", "/api/generate"])
@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"messages": []}, 400, "1 to 10000"),
        ({"messages": say("a")["messages"] * 10001}, 400, "1 to 10000"),
        (say(""), 400, "has any text"),
        (say("a" * 600), 400, "context of 512"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "system, user or assistant"),
        (say("a", temperature=2.5), 400, "temperature: Input should be less than or equal to 2"),
        (say("a", top_k=201), 400, "200"),
        (say("a", max_tokens=0), 400, "1 or more"),
        (say("a", steps=0), 400, "greater than or equal to 1"),
        (say("a", steps=4096, refine=0.5), 400, "The most is 128"),
        (say("a", block=513), 400, "is 512"),
        (say("a" * 10**5), 400, "takes more than 512 tokens"),
        (say("a", stpes=2), 400, "Did you mean steps?"),
        (say("a", seed=2**70), 400, "seed is"),
        (say("a", order="best"), 400, "Choose from"),
        (say("a", model="ar", steps=2), 400, "has no steps"),
        ({"messages": "hello"}, 422, "messages"),
        (say("a" * 2**20), 413, "1048576 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_told_the_limit(http, path, body, status, named):
    response = http.post(path, json=body)
    assert response.status_code == status and named in response.json()["detail"]


def test_odd_requests_get_an_answer_and_no_crash(http):
    def post(path, content):
        return http.post(path, content=content, headers={"Content-Type": "application/json"}).status_code

    assert post("/chat/completions", "{") == 422
    assert post("/chat/completions", iter([b" " * 2**19] * 3)) == 413  # no length declared
    assert post("/chat/completions", json.dumps(say("a", temperature=float("nan")))) == 400
    assert post("/v1/chat/completions", json.dumps(say("half a pair: \ud83c"))) in (200, 422)
    assert post("/v1/chat/completions", json.dumps(say("a", model="\ud83c"))) in (404, 422)
    assert post("/v1/chat/completions", json.dumps(say("a", **{"\ud83c": 1}))) == 400
    assert post("/api/generate", json.dumps(say("a", template=[-1, 9999]))) == 400


def test_other_origins_and_host_names_are_refused(http, server):
    assert http.post("/chat/completions", json=say("a"), headers={"Origin": server.address}).status_code == 200
    for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}, {"Host": "[bad"}):
        response = http.post("/chat/completions", json=say("a"), headers=headers)
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers


def test_another_address_needs_a_key():
    with pytest.raises(SystemExit, match="needs a key"):
        chat_web.main(["--host=0.0.0.0"])
    with serve(api_key="secret") as server, httpx.Client(base_url=server.address, trust_env=False) as http:
        keys = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer secret", "Host": "my-node"}]
        assert [http.get("/v1/models", headers=key).status_code for key in keys] == [401, 401, 200]
        assert [http.get(path).status_code for path in ("/", "/health", "/stats")] == [200, 200, 401]


def test_old_turns_make_room_and_that_is_said(http, server):
    roles = ["user", "assistant", "user", "assistant", "user"]
    turns = [{"role": role, "content": letter * 100} for role, letter in zip(roles, "abcde", strict=True)]
    response = http.post("/v1/chat/completions", json={"messages": [{"role": "system", "content": "S"}, *turns]})
    assert response.headers["x-dropped-messages"] == "2" and server.diffusion.inputs[-1][2:6] == list(b"S\n\nc")


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_stops_the_work(http, server, stream):
    server.diffusion.inputs.clear()
    with (
        pytest.raises(httpx.ReadTimeout),
        http.stream("POST", "/v1/chat/completions", json=say("slow" * 90, stream=stream), timeout=0.02) as response,
    ):
        response.read()
    wait_until_idle(http)
    assert events(http.post("/chat/completions", json=say("x")))[0]["token"] == "x"
    assert len(server.diffusion.inputs) < 20  # the whole reply would take 90 passes


def test_a_backlog_of_events_lets_the_loop_run():
    seen = []

    async def backlog():
        for i in range(3):
            asyncio.get_running_loop().call_soon(seen.append, "other work")
            yield {"i": i}

    async def read():
        async for _ in event_stream(backlog()).body_iterator:
            seen.append("event")

    asyncio.run(read())
    assert seen == ["event", "other work"] * 3


def test_old_turns_make_room_for_an_exact_length(http):
    turns = [{"role": role, "content": "a" * 100} for role in ("user", "assistant", "user")]
    start, *_, end = events(http.post("/api/generate", json={"messages": turns, "length": 300, "steps": 1}))
    assert (start["dropped"], end["written"]) == (2, 300)


def test_serving_from_python_is_the_command_without_other_flags(chatty, monkeypatch):
    runs = []
    monkeypatch.setattr(server_module, "run", lambda models, config: runs.append((models, config)))
    monkeypatch.setenv("NANOCHAT_API_KEY", "secret")
    chat_web.serve_models(["diffusion-d2", "base/d2"])
    chat_web.main(["-g", "diffusion-d2", "-g", "base/d2"])
    from_python, from_flags = runs
    assert from_python == from_flags
    models, config = from_python
    assert [(saved.source, saved.tag) for saved in models] == [("sft", "diffusion-d2"), ("base", "d2")]
    assert (config.host, config.port, config.api_key) == ("127.0.0.1", 8000, "secret")
