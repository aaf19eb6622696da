"""Turns a client's error into one line that holds no credential.

Clients quote the whole URL and the server's whole answer. The first may be signed, and the second
may repeat the request's headers, so only the parts that are named here are kept.
"""

import os
import re
from urllib.parse import unquote

_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|OSS)_\w*(KEY|SECRET|TOKEN)(_ID|_BASE64)?")
_SHORTEST_SECRET = 4
_STATUS = re.compile(r"status code: (\d{3})[^:]*")
_METADATA_HOSTS = ("169.254.169.254", "metadata.google.internal")
_LONGEST_PART = 400


class RequestError(OSError):
    """A request failed. That says nothing about the object."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def describe(error: Exception, where: str) -> RequestError:
    text, _, details = str(error).partition("\n\nDebug source:")
    status, code = _STATUS.search(text), _element(text, "Code")
    request = re.split(r"[<{\n]", text[: status.end()] if status else text)[0]
    request = re.sub(
        r"^.*Error performing | in [\d.]+\w?s\b|, max_retries: .*?(?= +- )", "", request
    )
    request = re.sub(r" +- (Server returned non-2xx status code: )?", ": ", request)
    parts = [where, request.rstrip(": "), code, _element(text, "Message")]
    if cause := re.search(r'\bmessage: "([^"]+)"', details) if not status else None:
        parts.append(cause[1])
    elif "TimedOut" in details:
        parts.append("timed out")
    if any(host in request for host in _METADATA_HOSTS):
        parts.append("the environment has no keys, and the machine gave no identity")
    message = ": ".join(scrub(part)[:_LONGEST_PART] for part in parts if part)
    number = 404 if isinstance(error, FileNotFoundError) else int(status[1]) if status else None
    return RequestError(message, number, code)


def scrub(text: str) -> str:
    """Remove the environment's secrets from a text, and the query and password of any URL in it."""
    secrets = {
        form
        for name, value in os.environ.items()
        if _SECRET_VARIABLE.fullmatch(name) and len(value) >= _SHORTEST_SECRET
        for form in (value, unquote(value))
    }
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[hidden]")
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(https?://[^\s?]*)\?\S*?(?=[:,]?(\s|$))", r"\1", text)


def _element(text: str, name: str) -> str | None:
    match = re.search(rf"<{name}>([^<\n]+)", text)
    return match[1] if match else None
