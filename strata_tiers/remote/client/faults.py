"""What went wrong with a bucket, in words of our own.

The client's messages quote URLs and replies, and those can hold keys and tokens. So none of their text is passed on.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ...errors import StorageError

PROFILE_FAILED = "the AWS profile gave no keys"

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,40})</Code>")


class _Sign(NamedTuple):
    pattern: str  # In the client's message.
    reason: str  # What `Stats` counts.
    words: str  # What we say.


# The first that matches counts.
_SIGNS = [
    _Sign(r"<Code>(NoSuchBucket|ContainerNotFound)<", "no_bucket", "there is no such bucket"),
    _Sign(PROFILE_FAILED, "denied", f"{PROFILE_FAILED}; its sign-on may have expired"),
    _Sign(r"TokenRequest|/api/token|Missing\w*Key|Credential\b[^=]", "denied", "there are no usable credentials"),
    _Sign(r"status code: 40[13]|PermissionDenied", "denied", "access was denied"),
    _Sign(r"status code: (429|503)", "throttled", "the store asks for fewer requests"),
    _Sign(
        r"BareRedirect|status code: 301|HeaderMalformed", "failed", "the bucket is in another region: set AWS_REGION"
    ),
    _Sign(r"status code: 501", "failed", "the store lacks a feature: try AWS_CONDITIONAL_PUT=disabled"),
    _Sign(r"status code", "failed", "the store refused a request"),
    _Sign(r"[Cc]ertificate", "unreachable", "its certificate is not trusted; for a private CA, set AWS_CA_BUNDLE"),
    _Sign(r"TimedOut", "timeout", "it did not answer in time"),
    _Sign(r"dns error", "unreachable", "its address is not known"),
    _Sign(r"kind: Connect", "unreachable", "nothing accepts a connection"),
    _Sign(r"HttpError", "unreachable", "the connection broke"),
    _Sign(r"StorageFull", "failed", "its disk is full"),
    _Sign(r"NotADirectory|AlreadyExists", "failed", "a file is where a folder should be"),
    _Sign(r"MissingAccount", "failed", "AZURE_STORAGE_ACCOUNT_NAME is not set"),
]


class RemoteError(StorageError):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def fault_of(error: BaseException, url: str) -> RemoteError:
    """Of the store's reply, only the status and the error code are quoted."""
    text = "TimedOut" if isinstance(error, TimeoutError) else str(error)
    reason = "failed"
    words = f"the client failed with {type(error).__name__}: check its settings"
    for sign in _SIGNS:
        if re.search(sign.pattern, text):
            reason = sign.reason
            words = sign.words
            break
    details = [match[1] for match in (_STATUS.search(text), _CODE.search(text)) if match]
    if details:
        words += f" ({' '.join(details)})"
    return RemoteError(reason, f"cannot use {url}: {words}")
