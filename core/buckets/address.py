"""The URL of a place in an object store. It holds no secret, so it may be shown and stored."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from traind.core.errors import UsageError

_OPTIONS = {
    "s3": ("endpoint", "region"),
    "oss": ("endpoint", "region"),
    "gs": ("endpoint",),
    "az": ("endpoint", "account"),
}
SCHEMES = tuple(_OPTIONS)

_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "oss": ("OSS_ENDPOINT",),
}
_OSS_KEY_VARIABLES = ("OSS_ACCESS_KEY_ID", "OSS_ACCESS_KEY_SECRET")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_ENDPOINT = re.compile(r"(https?://)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w.-]+)*/?", re.ASCII)
_NO_SECRETS = "Credentials belong in the environment, never in the URL"


@dataclass(frozen=True)
class BucketAddress:
    """A parsed store URL, such as `s3://bucket/path?region=...`."""

    scheme: str
    bucket: str
    path: str
    options: dict[str, str]

    def __str__(self) -> str:
        query = "&".join(f"{name}={value}" for name, value in sorted(self.options.items()))
        return self.url_of("") + (f"?{query}" if query else "")

    def path_of(self, key: str) -> str:
        if key.startswith("/") or ".." in key.split("/"):
            raise ValueError(f"the key {key!r} points outside the store")
        return f"{self.path}/{key}".strip("/")

    def url_of(self, key: str) -> str:
        return f"{self.scheme}://{self.bucket}/{self.path_of(key)}".removesuffix("/")


def is_url(location: str) -> bool:
    return "://" in location


def parse_address(url: str) -> BucketAddress:
    """Parse a store's URL. The errors quote no part of it that could be a secret."""
    scheme, _, rest = url.partition("://")
    if scheme not in _OPTIONS:
        named = f"{scheme}://" if re.fullmatch(r"[a-zA-Z\d]{1,8}", scheme) else "this URL"
        raise UsageError(f"{named} is not supported; there are {'://, '.join(SCHEMES)}://")
    place, _, query = rest.partition("?")
    bucket, _, path = place.partition("/")
    if not _NAME.fullmatch(bucket):
        raise UsageError(f"write {scheme}://BUCKET/PATH, with a bucket's bare name. {_NO_SECRETS}")
    path = path.rstrip("/")
    if path and ({"", ".", ".."} & set(path.split("/")) or not path.isprintable()):
        raise UsageError("the URL's path has an empty part, '.', '..' or a control character")

    options = {}
    for pair in query.split("&") if query else []:
        name, _, value = map(unquote, pair.partition("="))
        if name not in _OPTIONS[scheme] or name in options:
            known = " and ".join(_OPTIONS[scheme])
            raise UsageError(f"after its '?', {scheme}:// takes only {known}, once. {_NO_SECRETS}")
        if name == "endpoint":
            value = _endpoint(value, "the endpoint")
        elif not _NAME.fullmatch(value):
            raise UsageError(f"the URL's {name} is not a name")
        options[name] = value
    return BucketAddress(scheme, bucket, path, options)


@dataclass(frozen=True)
class S3Service:
    """Where an S3 bucket is served. `None` leaves the choice to the client."""

    endpoint: str | None
    region: str | None
    bucket_in_host: bool


def s3_service(address: BucketAddress) -> S3Service:
    endpoint, region = address.options.get("endpoint"), address.options.get("region")
    for name in _ENDPOINT_VARIABLES[address.scheme]:
        if endpoint is None and os.environ.get(name):
            endpoint = _endpoint(os.environ[name], name)
    if address.scheme == "oss" and endpoint is None:
        raise UsageError("oss:// needs ?endpoint=... in the URL, or OSS_ENDPOINT")
    if address.scheme == "s3":
        region = region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    # OSS speaks S3, but its own hosts want the bucket in the host name.
    is_alibaba = (urlsplit(endpoint or "").hostname or "").endswith(".aliyuncs.com")
    return S3Service(endpoint, region or None, is_alibaba)


def oss_keys() -> tuple[str, str, str | None]:
    """The key's id, its secret, and the token of a temporary key."""
    if missing := [name for name in _OSS_KEY_VARIABLES if not os.environ.get(name)]:
        raise UsageError(f"oss:// needs {' and '.join(missing)} in the environment")
    identifier, secret = (os.environ[name] for name in _OSS_KEY_VARIABLES)
    return identifier, secret, os.environ.get("OSS_SESSION_TOKEN") or None


def _endpoint(text: str, what: str) -> str:
    match = _ENDPOINT.fullmatch(text)
    if not match or int((match[3] or ":0")[1:]) > 65535:
        raise UsageError(f"{what} should be like https://HOST:PORT. {_NO_SECRETS}")
    return (text if is_url(text) else f"https://{text}").removesuffix("/")
