"""`min_tokens` and `max_tokens` over HTTP, for gaps and for open-ended text."""

import httpx
import pytest
from echo_server import serve_engines
from sentence_models import WORDS, bidirectional, fill_in_middle

GAP = {"prompt": "Mia", "suffix": " Oslo."}
MESSAGES = {"messages": [{"role": "user", "content": "Mia lives in"}]}


@pytest.fixture(scope="module", params=[bidirectional, fill_in_middle])
def post(request):
    with serve_engines([request.param()]) as address, httpx.Client(base_url=address, trust_env=False) as client:
        yield lambda path, **body: client.post(path, json={"temperature": 0, **body})


def test_max_tokens_is_a_gaps_ceiling(post):
    answer = post("/v1/completions", **GAP).json()
    [choice] = answer["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" lives in", "stop")
    n_given = len(WORDS.encode_document("Mia Oslo."))
    assert answer["usage"] == {"prompt_tokens": n_given, "completion_tokens": 2, "total_tokens": n_given + 2}
    # An editor's ceiling may be larger than the context.
    assert post("/v1/completions", **GAP, max_tokens=4096).json()["choices"] == [choice]


@pytest.mark.parametrize("length", [1, 5])
def test_equal_limits_are_an_exact_length(post, length):
    answer = post("/v1/completions", **GAP, min_tokens=length, max_tokens=length).json()
    assert answer["usage"]["completion_tokens"] == length
    assert answer["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Mia lives in"}),
        ("/v1/chat/completions", MESSAGES),
        ("/chat/completions", MESSAGES),
        ("/api/generate", MESSAGES),
    ],
)
def test_every_endpoint_heeds_min_tokens(post, path, body):
    short, long = (post(path, **body, seed=1, max_tokens=12, min_tokens=least).text for least in (0, 12))
    assert len(long) > len(short)
    refused = post(path, **body, max_tokens=8, min_tokens=9)
    assert refused.status_code == 400
    assert "min_tokens is 9" in refused.json()["detail"]
