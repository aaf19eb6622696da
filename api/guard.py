"""Who may ask what. It stands in front of every route, so a new one cannot be left open."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from traind.api.problems import problem

OPEN_PATHS = ("/healthz", "/readyz")
MAX_BODY_BYTES = 1 << 16


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, token: str, on_loopback: bool) -> None:
        self._app, self._token, self._on_loopback = app, token.encode(), on_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, is_read = Headers(scope=scope), scope["method"] in ("GET", "HEAD")
        if is_read and scope["path"] in OPEN_PATHS:
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        token = given.strip().encode("latin-1")
        if scheme.lower() == "bearer" and secrets.compare_digest(token, self._token):
            too_long = int(headers.get("content-length", 0)) > MAX_BODY_BYTES
            return problem(413, f"a body may have {MAX_BODY_BYTES} bytes") if too_long else None
        if not (is_read and self._on_loopback):
            cause = "the token is wrong" if token else "this request needs the token"
            detail = f"{cause}: send `Authorization: Bearer TOKEN`, with the text of RUN_DIR/token"
            return problem(401, detail, {"WWW-Authenticate": "Bearer"})
        # A web page can reach loopback by pointing its own name there, but not hide that name.
        if not is_loopback(_host_name(headers.get("host", "localhost"))):
            return problem(403, "without the token, the Host header must be a loopback address")
        return None


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
