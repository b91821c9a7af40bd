"""Start the server: load the models onto each device, open the port, and serve until interrupted."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import uvicorn
from fastapi import FastAPI

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.errors import UserError
from nanochat.common.gpus import GIB
from nanochat.common.runtime import Runtime, choose_device_type, choose_dtype
from nanochat.engine import Engine
from nanochat.serve import memory
from nanochat.serve.app import make_app
from nanochat.serve.config import ServerConfig
from nanochat.serve.scheduler import Scheduler
from nanochat.serve.service import Service
from nanochat.serve.worker import Worker


def run(models: list[Checkpoint], config: ServerConfig) -> None:
    """The first model is the default."""
    engines = [load_engines(models, device) for device in choose_devices(config)]
    service = make_service(engines, config)
    listener = listen(config.host, config.port)
    for worker in service.scheduler.workers:
        worker.warm_up()
    print(f"Serving {', '.join(service.engines)} at {url(config.host, listener)} (Ctrl-C to stop)", flush=True)
    try:
        make_server(make_app(service, config.api_key)).run(sockets=[listener])
    except KeyboardInterrupt:
        print("\nStopped serving.", flush=True)
        raise


@contextmanager
def in_background(service: Service, api_key: str | None = None, port: int = 0) -> Iterator[int]:
    """Serve on loopback from a thread. Yields the port, which by default is any free one."""
    server = make_server(make_app(service, api_key))
    with listen("127.0.0.1", port) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def make_service(engines: list[dict[str, Engine]], config: ServerConfig) -> Service:
    """`engines` has each device's copy of the models."""
    workers = []
    for index, by_name in enumerate(engines):
        device = next(iter(by_name.values())).model.network.device
        budget = config.batch_memory * GIB if config.batch_memory else memory.default_budget(device)
        workers.append(Worker(index, device, by_name, config.batch_size, budget))
    return Service(Scheduler(workers, config.queue_size), config.defaults)


def choose_devices(config: ServerConfig) -> list[torch.device]:
    device_type = choose_device_type(config.device_type, 1)
    if device_type == "cuda":
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    else:
        devices = [torch.device(device_type)]
    if config.num_gpus > len(devices):
        raise UserError(
            f"--num-gpus={config.num_gpus} is more than the {len(devices)} {device_type} device(s) here. Lower it."
        )
    return devices[: config.num_gpus]


def load_engines(models: list[Checkpoint], device: torch.device) -> dict[str, Engine]:
    runtime = Runtime(device, choose_dtype(device))
    engines = [Engine.load(saved, runtime) for saved in models]
    names = [engine.name for engine in engines]
    if len(set(names)) < len(names):
        raise UserError(f"Two models have one name: {', '.join(names)}. Rename a folder.")
    return dict(zip(names, engines, strict=True))


def listen(host: str, port: int) -> socket.socket:
    """The socket is opened here and not by uvicorn, so that its address is known even when the port is 0."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port} ({error}). Choose another --port.") from error
    # Connections inherit this. Without it, a body waits 40 ms for the client to acknowledge the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(host: str, listener: socket.socket) -> str:
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    port = listener.getsockname()[1]
    return f"http://{host}:{port}"


class Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up on every client first. Each open request then ends in good order, as if its client had left."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def make_server(app: FastAPI) -> uvicorn.Server:
    """It logs no requests."""
    return Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
