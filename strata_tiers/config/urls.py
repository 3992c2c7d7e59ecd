"""A bucket's URL, as people type it."""

from __future__ import annotations

import re

from ..errors import ConfigError

_BUCKET_URL = re.compile(r"(?P<scheme>s3|gs|az)://(?P<bucket>[\w.-]+)(?P<path>/.*)?", re.IGNORECASE)
_FILE_URL = re.compile(r"(?P<scheme>file)://(?P<bucket>)(?P<path>/.*)", re.IGNORECASE)
_KEY_PORT_OR_QUERY = re.compile(r"^[^/]*//[^/]*[@:]|[?#]")
_FORMS = "s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or file:///folder"


def is_url(text: str) -> bool:
    """Whether the text begins with a scheme. A single letter is no scheme, but a Windows drive."""
    return bool(re.match(r"\s*\w{2,}://", text))


def checked_url(value: object) -> str:
    """The URL in its one normal form. No message quotes the value, because a wrong one may hold a password."""
    if not isinstance(value, str) or not value.strip().isprintable():
        raise ConfigError(f"remote must be a URL such as {_FORMS}")
    text = value.strip()
    if _KEY_PORT_OR_QUERY.search(text):
        raise ConfigError("remote cannot have a key, a port or a query: those come from the environment")
    match = _BUCKET_URL.fullmatch(text) or _FILE_URL.fullmatch(text)
    if not match:
        raise ConfigError(f"remote must be a URL such as {_FORMS}; a server's address goes in AWS_ENDPOINT_URL")
    scheme, bucket, path = match.groups(default="")
    folders = [folder for folder in path.split("/") if folder]
    if "." in folders or ".." in folders or not (bucket or folders):
        raise ConfigError("remote must name a folder, without . or .. in its path")
    return "/".join([f"{scheme.lower()}://{bucket}", *folders])
