"""What one request for log-probabilities may cost the others."""

import json
import socket
import threading

import httpx
import pytest
from echo_server import BYTES, VOCAB_SIZE
from helpers import random_model

from nanochat.engine import Engine
from nanochat.serve import logprobs
from nanochat.serve.config import ServerConfig
from nanochat.serve.server import in_background, make_service


@pytest.fixture
def service():
    engine = Engine("ar", random_model("ar", VOCAB_SIZE, seq_len=512), BYTES, is_chat=True)
    return make_service([{engine.name: engine}], ServerConfig())


def test_a_hangup_ends_the_scoring_of_prompts(service, monkeypatch):
    score_prompt = logprobs.score_prompt
    has_begun = threading.Event()
    has_left = threading.Event()
    scored = []

    def score_once_the_client_has_left(engine, prompt, n_top):
        has_begun.set()
        has_left.wait(30)
        scored.append(prompt)
        return score_prompt(engine, prompt, n_top)

    monkeypatch.setattr(logprobs, "score_prompt", score_once_the_client_has_left)
    body = json.dumps({"prompt": ["abc"] * 32, "echo": True, "logprobs": 0, "max_tokens": 0})
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with in_background(service) as port:  # which waits for its requests to end
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
            assert has_begun.wait(30)
        has_left.set()
    assert len(scored) <= 2


def test_an_answer_holds_a_limited_number_of_alternatives(service):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "n": 32, "logprobs": True, "top_logprobs": 20}
    echo = {"prompt": ["a" * 511] * 16, "n": 2, "echo": True, "logprobs": 20, "max_tokens": 1}
    with in_background(service) as port, httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", trust_env=False) as http:
        for path, body, param in [("/chat/completions", chat, "top_logprobs"), ("/completions", echo, "logprobs")]:
            error = http.post(path, json=body).json()["error"]
            assert error["param"] == param and "Lower it to 12," in error["message"]
        assert http.post("/chat/completions", json=chat | {"max_tokens": 2}).status_code == 200
        assert http.post("/completions", json=echo | {"prompt": "a"}).status_code == 200
