"""Errors as `application/problem+json` (RFC 9457)."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from traind.core.errors import BusyError, ConflictError, DamageError, NotFoundError, well_formed

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    title: str
    status: int
    detail: str


def problem(
    status: int, detail: str, headers: Mapping[str, str] | None = None, **members: object
) -> JSONResponse:
    detail = well_formed(detail)
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail).model_dump()
    return JSONResponse(body | members, status, headers, media_type=MEDIA_TYPE)


def documented(descriptions: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}
    return {code: {"description": text, "content": content} for code, text in descriptions.items()}


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def http_error(_: Request, error: HTTPException) -> JSONResponse:
        return problem(error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        causes = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        return problem(422, "; ".join(causes))

    @app.exception_handler(ConflictError)
    @app.exception_handler(NotFoundError)
    async def refused(_: Request, error: Exception) -> JSONResponse:
        return problem(409 if isinstance(error, ConflictError) else 404, str(error))

    @app.exception_handler(BusyError)
    async def busy(_: Request, error: BusyError) -> JSONResponse:
        return problem(429, str(error), {"Retry-After": "5"})

    @app.exception_handler(OSError)
    @app.exception_handler(DamageError)
    async def unreadable(_: Request, error: Exception) -> JSONResponse:
        return problem(503, f"cannot read the store: {error}")

    @app.exception_handler(Exception)
    async def unexpected(_: Request, error: Exception) -> JSONResponse:
        return problem(500, f"{type(error).__name__}; the daemon's log has the traceback")
