"""What went wrong with a bucket, in words of our own.

The client's messages quote URLs and replies, and those can hold keys and tokens. So none of their text is passed on.
"""

from __future__ import annotations

import os
import re

from ...errors import ConfigError, StorageError

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,40})</Code>")
# What the client says, the reason that `Stats` counts, and what we say.
_SIGNS = [
    (r"<Code>(NoSuchBucket|ContainerNotFound)<", "no_bucket", "there is no such bucket"),
    (r"TokenRequest|/api/token|Missing\w*Key|Credential\b[^=]", "denied", "the environment has no usable credentials"),
    (r"status code: 40[13]|PermissionDenied", "denied", "access was denied"),
    (r"status code: (429|503)", "throttled", "the store asks for fewer requests"),
    (r"BareRedirect|status code: 301|HeaderMalformed", "failed", "the bucket is in another region: set AWS_REGION"),
    (r"status code: 501", "failed", "the store lacks a feature: try AWS_CONDITIONAL_PUT=disabled"),
    (r"status code", "failed", "the store refused a request"),
    (r"[Cc]ertificate", "unreachable", "its certificate is not trusted"),
    (r"TimedOut", "timeout", "it did not answer in time"),
    (r"dns error", "unreachable", "its address is not known"),
    (r"kind: Connect", "unreachable", "nothing accepts a connection"),
    (r"HttpError", "unreachable", "the connection broke"),
    (r"StorageFull", "failed", "its disk is full"),
    (r"NotADirectory|AlreadyExists", "failed", "a file is where a folder should be"),
    (r"MissingAccount", "failed", "AZURE_STORAGE_ACCOUNT_NAME is not set"),
]  # fmt: skip
_SETTINGS = re.compile(r"(AWS|AZURE)_\w*(KEY|KEY_ID|TOKEN|REGION|ACCOUNT_NAME|(?P<address>ENDPOINT(_URL(_S3)?)?))")


class RemoteError(StorageError):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def fault_of(error: BaseException, url: str) -> RemoteError:
    text = "TimedOut" if isinstance(error, TimeoutError) else str(error)
    found = ((reason, words) for sign, reason, words in _SIGNS if re.search(sign, text))
    reason, words = next(found, ("failed", f"the client failed with {type(error).__name__}: check its settings"))
    details = " ".join(match[1] for sign in (_STATUS, _CODE) if (match := sign.search(text)))
    return RemoteError(reason, f"cannot use {url}: {words}" + f" ({details})" * bool(details))


def check_environment(url: str) -> None:
    """The client panics on these, and only at its first request."""
    for name, value in os.environ.items():
        if (match := _SETTINGS.fullmatch(name)) and url.startswith("s3" if match[1] == "AWS" else "az"):
            if not re.fullmatch(r"[!-~]*", value):
                raise ConfigError(f"{name} has a space, a line end or another character that cannot be sent")
            if match["address"] and not re.fullmatch(r"https?://[^/@]+(/.*)?", value):
                raise ConfigError(f"{name} must be an address such as https://host:port")
