"""Who may talk to the server, and how much they may send."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanochat.serve.config import is_loopback
from nanochat.serve.refusals import Refusal

MAX_BODY_BYTES = 2**20


class Guard:
    """ASGI middleware, which every request passes before it reaches an endpoint."""

    def __init__(self, app: ASGIApp, api_key: str | None):
        self.app = app
        self.api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Check the headers, read the body up to its limit, and only then call the application."""
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        objection = self._check_headers(scope["path"], Headers(scope=scope))
        if objection:
            await objection.response()(scope, receive, send)
            return
        body = await _read_body(receive)
        if body is None:
            return
        if len(body) > MAX_BODY_BYTES:
            message = f"The body is over the limit of {MAX_BODY_BYTES} bytes. Send less."
            await Refusal(message, code="request_too_large", status=413).response()(scope, receive, send)
            return
        await self.app(scope, _replay(body, receive), send)

    def _check_headers(self, path: str, headers: Headers) -> Refusal | None:
        """Any web page that the user visits can send requests to 127.0.0.1, so listening on loopback is not enough.

        A page that does so directly is known by its Origin. One that points a name of its own at 127.0.0.1 (DNS
        rebinding) is known by its Host.
        """
        host = headers.get("host", "")
        if not self.api_key and not _names_loopback(host):
            message = "Only localhost is served. To allow other names, start the server with an API key."
            return Refusal(message, code="host_not_allowed", status=403)
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            message = "Pages from other origins may not call this server. Use its own page."
            return Refusal(message, code="origin_not_allowed", status=403)
        if self.api_key and not _is_public(path) and not _has_key(headers, self.api_key):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return Refusal(message, code="invalid_api_key", status=401)
        return None


def _names_loopback(host_header: str) -> bool:
    try:
        hostname = urlsplit(f"//{host_header}").hostname  # without the port
    except ValueError:
        return False
    return is_loopback(hostname or "")


def _is_public(path: str) -> bool:
    """The page has to load before it can ask for the key."""
    return path in ("/", "/health", "/logo.svg") or path.startswith("/static/")


def _has_key(headers: Headers, api_key: str) -> bool:
    given = headers.get("authorization", "").encode("latin-1")  # the bytes as they were sent
    return secrets.compare_digest(given, f"Bearer {api_key}".encode())


async def _read_body(receive: Receive) -> bytes | None:
    """Stops once it is over the limit, whatever length was declared. Returns None if the client has left."""
    body = bytearray()
    while len(body) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        if not message.get("more_body", False):
            break
    return bytes(body)


def _replay(body: bytes, receive: Receive) -> Receive:
    """A `receive` that gives the body once more, and after it whatever comes next, such as the disconnect."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        if unread:
            return unread.pop()
        return await receive()

    return receive_again
