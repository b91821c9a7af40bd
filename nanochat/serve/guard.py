"""Who may talk to the server, and how much they may send."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 2**20
OPEN_PATHS = ("/", "/health", "/logo.svg", "/static/")  # the page has to load before it can ask for the key


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refusal(status: int, message: str) -> JSONResponse:
    """`detail` is where nanochat's clients look, and `error` is where OpenAI's do."""
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    return JSONResponse({"detail": message, "error": error}, status, {"Retry-After": "1"} if status == 429 else None)


class Guard:
    """Without a key, only this machine's own names are served. Otherwise any web page that the user visits could
    reach the server, directly or by pointing a name of its own at 127.0.0.1.
    """

    def __init__(self, app: ASGIApp, api_key: str | None):
        self.app, self.api_key = app, api_key

    def _objection(self, path: str, headers: Headers) -> JSONResponse | None:
        host = headers.get("host", "")
        try:
            local = is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            local = False
        if not (local or self.api_key):
            return refusal(403, "Only localhost is served. To allow other names, start the server with an API key.")
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return refusal(403, "Pages from other origins may not call this server. Use its own page.")
        is_open = path in OPEN_PATHS or path.startswith(OPEN_PATHS[-1])
        given = headers.get("authorization", "").encode("latin-1")
        if self.api_key and not is_open and not secrets.compare_digest(given, f"Bearer {self.api_key}".encode()):
            return refusal(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        objection = self._objection(scope["path"], Headers(scope=scope))
        body, more = bytearray(), True
        while more and not objection:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > MAX_BODY_BYTES:
                objection = refusal(413, f"The body is over the limit of {MAX_BODY_BYTES} bytes. Send less.")
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await (objection or self.app)(scope, replay, send)
