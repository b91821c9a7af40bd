"""The web application: its endpoints put together, the page's files, and how mistakes are answered."""

from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import Scope

from nanochat.common.errors import UserError
from nanochat.serve import nanochat_api, openai_api, page_api
from nanochat.serve.guard import Guard
from nanochat.serve.refusals import Refusal
from nanochat.serve.scheduler import QueueFull
from nanochat.serve.service import Service

STATIC = Path(__file__).parent / "static"
PAGE_POLICY = "default-src 'self'; frame-ancestors 'none'; base-uri 'none'"
REVALIDATE = {"Cache-Control": "no-cache"}  # or after an upgrade a browser would mix old modules with new ones
OVER_A_LIMIT = ("greater_than_equal", "less_than_equal", "too_long", "string_too_long")  # pydantic's error types


class PageFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(REVALIDATE)
        return response


def make_app(service: Service, api_key: str | None) -> FastAPI:
    """The endpoints find the service in the application's state: see `ServiceOfApp`."""
    app = FastAPI(openapi_url=None)  # FastAPI's own docs pages load scripts from elsewhere
    app.state.service = service
    app.add_middleware(Guard, api_key=api_key)

    app.include_router(nanochat_api.router)
    app.include_router(openai_api.router)
    app.include_router(page_api.router)
    app.get("/")(page)
    app.get("/logo.svg")(logo)
    app.mount("/static", PageFiles(directory=STATIC))

    app.exception_handler(UserError)(refuse_mistake)
    app.exception_handler(Exception)(report_failure)
    app.exception_handler(QueueFull)(refuse_when_busy)
    app.exception_handler(HTTPException)(refuse_with_status)
    app.exception_handler(RequestValidationError)(refuse_invalid_body)
    return app


async def page() -> Response:
    return FileResponse(STATIC / "index.html", headers={"Content-Security-Policy": PAGE_POLICY, **REVALIDATE})


async def logo() -> Response:
    return FileResponse(STATIC / "logo.svg")


async def refuse_mistake(connection: Request, error: UserError) -> Response:
    return Refusal.of(error).response()


async def report_failure(connection: Request, error: Exception) -> Response:
    """Uvicorn then logs the error and closes the connection, so the client must not send its next request there."""
    response = Refusal.of(error).response()
    response.headers["Connection"] = "close"
    return response


async def refuse_when_busy(connection: Request, error: QueueFull) -> Response:
    response = Refusal(str(error), code="rate_limit_exceeded", status=429).response()
    response.headers["Retry-After"] = "1"
    return response


async def refuse_with_status(connection: Request, error: HTTPException) -> Response:
    """For a path or a method that no endpoint has, and a body that cannot be decoded."""
    message = f"{error.detail}: {connection.method} {connection.url.path}. OpenAI's endpoints are under /v1."
    return Refusal(message, status=error.status_code).response()


async def refuse_invalid_body(connection: Request, error: RequestValidationError) -> Response:
    """A value beyond its limit gets 400, and a body of the wrong shape 422."""
    over_a_limit = [problem for problem in error.errors() if problem["type"] in OVER_A_LIMIT]
    problem = (over_a_limit or error.errors())[0]
    field = problem["loc"][1] if len(problem["loc"]) > 1 else None  # after "body"; for broken JSON, an offset
    if not isinstance(field, str):
        message = "The body is not a JSON object. Send one, with the header `Content-Type: application/json`."
        return Refusal(message, code="invalid_json", status=422).response()
    message = f"{field}: {problem['msg']}."
    if over_a_limit:
        return Refusal(message, field, "invalid_value").response()
    code = "missing_required_parameter" if problem["type"] == "missing" else "invalid_type"
    return Refusal(message, field, code, status=422).response()
