"""Stopping the server while it has work."""

import asyncio
import json
import socket

from echo_server import BYTES, echoing_diffusion

from nanochat.engine import Engine
from nanochat.serve.app import make_app
from nanochat.serve.config import ServerConfig
from nanochat.serve.server import make_server, make_service


def post(address, path, stream):
    body = json.dumps({"messages": [{"role": "user", "content": "slow" * 50}], "stream": stream})
    client = socket.create_connection(address)
    client.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return client


def test_open_requests_end_without_a_traceback_and_none_looks_complete(capfd):
    engine = Engine("diffusion", echoing_diffusion(), BYTES, is_chat=True)
    service = make_service([{engine.name: engine}], ServerConfig(batch_size=2))
    scheduler = service.scheduler
    server = make_server(make_app(service, None))
    listener = socket.create_server(("127.0.0.1", 0))
    requests = [("/v1/chat/completions", True), ("/v1/chat/completions", False), ("/chat/completions", True)]
    clients = [post(listener.getsockname(), path, stream) for path, stream in requests]

    async def stop_once_all_are_open():
        serving = asyncio.create_task(server.serve([listener]))
        while len(scheduler.generations) < len(clients):
            await asyncio.sleep(0.01)
        server.should_exit = True  # as uvicorn's handler of Ctrl-C does
        await serving

    asyncio.run(asyncio.wait_for(stop_once_all_are_open(), 30))
    assert not scheduler.generations and capfd.readouterr().err == ""
    for client in clients:
        with client, client.makefile("rb") as response:
            received = response.read()
        assert b"DONE" not in received and b'"done"' not in received and b'"usage"' not in received
