"""Makes the obstore client for a bucket's URL, with the credentials and settings that the machine has for it."""

from __future__ import annotations

import importlib.util
import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ...errors import ConfigError
from .aws import aws_settings, require_address
from .faults import fault_of

# By itself the client would retry ten times, for three minutes. These ride out a dropped connection or a burst of 503s.
_RETRIES = 3
_VARIABLE = re.compile(r"(AWS|AZURE)_\w*(KEY|KEY_ID|TOKEN|REGION|ACCOUNT_NAME|(?P<address>ENDPOINT(_URL(_S3)?)?))")


def _require_library(name: str) -> None:
    if not importlib.util.find_spec(name):
        raise ConfigError(f'remote needs {name}: install the extra, with pip install ".[remote]"')


def _check_environment(url: str) -> None:
    """The client panics on a variable that it cannot put into a request, and only at its first request."""
    for name, value in os.environ.items():
        match = _VARIABLE.fullmatch(name)
        if not match or not url.startswith("s3" if name.startswith("AWS") else "az"):
            continue
        if not re.fullmatch(r"[!-~]*", value):
            raise ConfigError(f"{name} has a space, a line end or another character that cannot be sent")
        if match["address"]:
            require_address(value, name)


def open_store(url: str, timeout_s: float, *, may_create: bool) -> Any:
    """It makes no request. With `may_create`, the folder of a file:// URL is made if it is missing."""
    _require_library("obstore")
    import obstore.exceptions

    _check_environment(url)
    try:
        return _open_folder(url, may_create) if url.startswith("file:") else _open_cloud(url, timeout_s)
    except ConfigError:
        raise
    except OSError as error:
        raise ConfigError(f"cannot use {url}: {error.strerror}") from None
    except (obstore.exceptions.BaseError, ValueError) as error:
        fault = fault_of(error, url)
    raise ConfigError(str(fault))  # Outside of the handler, so that it has no context that quotes a key.


def _open_folder(url: str, may_create: bool) -> Any:
    import obstore.store

    folder = Path(url2pathname(urlsplit(url).path))
    if may_create:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.stat()  # For a plainer error than the client's.
    return obstore.store.LocalStore(folder)


def _open_cloud(url: str, timeout_s: float) -> Any:
    import obstore.store

    # Plain HTTP is used only where the endpoint says http://.
    client_options: Any = {"allow_http": True, "timeout": timedelta(seconds=timeout_s)}
    store_options: dict[str, Any] = {}
    if url.startswith("s3:"):
        _require_library("botocore")
        settings = aws_settings()
        client_options |= settings.client_options
        store_options = settings.store_options
    return obstore.store.from_url(
        url, client_options=client_options, retry_config={"max_retries": _RETRIES}, **store_options
    )
