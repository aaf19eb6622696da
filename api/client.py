"""Talks to a run, given its URL or its directory. A directory can be read with no daemon."""

import asyncio
import os
from pathlib import Path
from typing import Any, Protocol

import httpx

from traind.api.views import Views
from traind.core.errors import TraindError, UsageError
from traind.core.rundir import TOKEN_VARIABLE, RunDirectory
from traind.daemon.records import read_records
from traind.daemon.status import stored_status

Json = dict[str, Any]

_CONNECT_SECONDS = 5.0
_ANSWER_SECONDS = 60.0


class Reader(Protocol):
    """Each method returns the JSON of the route with its name."""

    def status(self) -> Json: ...
    def lr(self) -> Json: ...
    def metrics(self) -> Json: ...
    def history(self, name: str) -> Json: ...
    def checkpoints(self) -> Json: ...


class Client:
    def __init__(self, url: str, token: str | None = None) -> None:
        self._url = url.rstrip("/")
        token = token or os.environ.get(TOKEN_VARIABLE, "").strip()
        self._headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}
        # Proxy variables are ignored: a proxy cannot reach the node, and must not see the token.
        self._http = httpx.Client(trust_env=False)

    def run_id(self) -> str | None:
        """Who answers at this address. The token is not sent."""
        try:
            answer = self._http.get(f"{self._url}/healthz", timeout=_CONNECT_SECONDS).json()
            return str(answer["run_id"])
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError):
            return None

    def status(self) -> Json:
        return self._ask("GET", "/v1/status")

    def lr(self) -> Json:
        return self._ask("GET", "/v1/lr")

    def metrics(self) -> Json:
        return self._ask("GET", "/v1/metrics")

    def history(self, name: str) -> Json:
        return self._ask("GET", "/v1/metrics/history", {"name": name})

    def checkpoints(self) -> Json:
        return self._ask("GET", "/v1/checkpoints")

    def command(self, route: str, wait: float, body: Json | None = None) -> Json:
        return self._ask("POST", f"/v1/{route}", {"wait": wait}, body)

    def _ask(
        self, method: str, path: str, query: Json | None = None, body: Json | None = None
    ) -> Json:
        seconds = _ANSWER_SECONDS + (query or {}).get("wait", 0)
        try:
            response = self._http.request(
                method,
                self._url + path,
                params=query,
                json=body,
                headers=self._headers,
                timeout=httpx.Timeout(seconds, connect=_CONNECT_SECONDS),
            )
            answer: Json = response.json()
        except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
            raise UsageError(f"{self._url} is not a valid address: {error}") from None
        except httpx.HTTPError as error:
            raise TraindError(f"no daemon answers at {self._url}: {error}") from None
        except ValueError:
            raise TraindError(f"what answers at {self._url} is not traind") from None
        if response.status_code == 401:
            raise UsageError(
                f"{self._url} wants the run's token. Name the run directory in place of the URL, "
                f"or set {TOKEN_VARIABLE} to the text of RUN_DIR/token."
            )
        if response.is_error:
            raise TraindError(answer.get("detail") or f"{self._url}: {response.reason_phrase}")
        return answer


class StoredRun:
    def __init__(self, path: Path) -> None:
        records = read_records(path)
        self._views = Views(records, lambda: stored_status(records))

    def status(self) -> Json:
        return self._views.status().model_dump()

    def lr(self) -> Json:
        return self._views.lr().model_dump()

    def metrics(self) -> Json:
        metrics: Json = self.status()["metrics"]
        return metrics

    def history(self, name: str) -> Json:
        return asyncio.run(self._views.history(name, -1, None)).model_dump()

    def checkpoints(self) -> Json:
        return self._views.checkpoints().model_dump()


def find_daemon(target: str) -> Client | None:
    if "://" in target:
        return Client(target)
    directory = RunDirectory(Path(target))
    for address in directory.addresses():
        client = Client(address.url, directory.token())
        # A killed daemon leaves its address behind, and another run may have the port by now.
        if client.run_id() == address.run_id:
            return client
    return None


def open_reader(target: str) -> Reader:
    return find_daemon(target) or StoredRun(Path(target))
