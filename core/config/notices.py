"""The section that says which warnings of a coming shutdown to watch for."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from traind.core.config.values import Positive, Section, Text

CloudName = Literal["aws", "gcp", "azure", "alibaba"]

_ORIGIN = re.compile(r"https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::(?P<port>\d+))?/?", re.ASCII)


def _is_origin(url: str) -> str:
    match = _ORIGIN.fullmatch(url)
    if not match or not 0 < int(match["port"] or 80) < 65536:
        raise ValueError(f"should be http://HOST or http://HOST:PORT, with no path, not {url!r}")
    return url


def _is_path(text: str) -> str:
    if "\0" in text:
        raise ValueError("a path cannot hold a NUL character")
    return text


class NoticesConfig(Section):
    cloud: CloudName | None = None
    """Watch this provider's metadata service for spot notices."""
    endpoint: Annotated[str, AfterValidator(_is_origin)] | None = None
    """Where that service is. By default the provider's usual address."""
    file: Annotated[Text, AfterValidator(_is_path)] | None = None
    """Drain when this file appears, or is touched."""
    time_limit_seconds: Positive | None = None
    """Drain this long after the daemon's start."""

    @model_validator(mode="after")
    def _endpoint_has_a_cloud(self) -> Self:
        if self.endpoint and not self.cloud:
            raise ValueError("with `endpoint`, set `cloud` to aws, gcp, azure or alibaba")
        return self
