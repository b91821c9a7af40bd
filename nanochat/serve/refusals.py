"""Errors as clients get them: `detail` is where nanochat's look, and `error` is where OpenAI's do."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.responses import Response

from nanochat.common.errors import UserError
from nanochat.engine import ContextExceeded

ERROR_TYPES = {429: "rate_limit_error", 500: "server_error"}  # by status; any other is the request's fault


class Refusal(UserError):
    """`param` is the request's field at fault, such as messages[2].role. `code` is OpenAI's name for the cause."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400):
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    @classmethod
    def of(cls, error: Exception, param: str | None = None) -> "Refusal":
        """Only a user's mistake is told as it is. What any other error says is for the server's log."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ContextExceeded):
            return cls(str(error), param, "context_length_exceeded")
        if isinstance(error, UserError):
            return cls(str(error), param, "invalid_value" if param else None)
        return cls("The server failed on this request. Its log says why.", code="server_error", status=500)

    def body(self) -> dict[str, object]:
        kind = ERROR_TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"detail": str(self), "error": error}

    def response(self) -> Response:
        """In ASCII, because a message may quote half of a surrogate pair, which UTF-8 cannot hold."""
        return Response(json.dumps(self.body()), self.status, media_type="application/json")


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """A user's mistake in this block is one in that field."""
    try:
        yield
    except UserError as error:
        raise Refusal.of(error, param) from error
