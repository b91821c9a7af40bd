"""The benchmark's HTTP clients. They run in a process of their own, or they would slow the server's Python down."""

import json
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPResponse

Body = Mapping[str, object]


def _post(connection: HTTPConnection, body: Body) -> HTTPResponse:
    """Returns once the headers have come, and so once the server has taken the request."""
    streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
    connection.request("POST", "/v1/completions", json.dumps(streamed), {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"The server answered {response.status}: {response.read().decode()}")
    return response


def _count_tokens(response: HTTPResponse) -> int:
    """Reads the whole stream. Its last event is [DONE], and the one before that has the usage."""
    *_, usage, _, _ = response.read().decode().split("\n\n")
    return json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"]


def tokens_a_second(port: int, bodies: list[Body], rounds: int) -> float:
    """A client for each body sends it so many times, each time as soon as it has the last answer."""

    def client(body: Body) -> int:
        connection = HTTPConnection("127.0.0.1", port)
        n_tokens = sum(_count_tokens(_post(connection, body)) for _ in range(rounds))
        connection.close()
        return n_tokens

    started = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        n_tokens = sum(pool.map(client, bodies))
    return n_tokens / (time.perf_counter() - started)


def seconds_behind(port: int, long: Body, short: Body) -> float:
    """How long the whole answer to one request takes, just after another has been sent."""
    first = HTTPConnection("127.0.0.1", port)
    second = HTTPConnection("127.0.0.1", port)
    unread = _post(first, long)
    started = time.perf_counter()
    _count_tokens(_post(second, short))
    seconds = time.perf_counter() - started
    unread.close()
    first.close()
    second.close()
    return seconds
