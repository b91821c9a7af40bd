"""The server's settings. Their defaults are those of chat_web's flags."""

import ipaddress
import math
from dataclasses import dataclass

from nanochat.common.errors import UserError
from nanochat.options import TOP_K


def is_loopback(host: str) -> bool:
    if host.lower() == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class RequestDefaults:
    """For a request that does not say."""

    temperature: float = 0.8
    top_k: int = TOP_K
    max_tokens: int = 512


@dataclass(frozen=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    device_type: str = ""  # by default the best that is present
    num_gpus: int = 1  # one worker each
    batch_size: int = 64  # the most sequences that a worker decodes at once
    batch_memory: float | None = None  # GiB a worker, beyond the weights. By default `memory.default_budget`.
    queue_size: int = 32  # sequences that may wait beyond the workers' batches
    defaults: RequestDefaults = RequestDefaults()

    def __post_init__(self) -> None:
        if self.batch_memory is not None and not 0 < self.batch_memory < math.inf:
            raise UserError(f"--batch-memory={self.batch_memory} must be a number of GiB above 0, such as 2 or 0.5.")
        if not self.api_key and not is_loopback(self.host):
            raise UserError(f"--host {self.host} lets other machines in, so it needs a key. Set NANOCHAT_API_KEY.")
