"""AWS profiles: `AWS_PROFILE`, `~/.aws/config` and `~/.aws/credentials`.

obstore reads only environment variables, and asks the machine's role if they have no keys. botocore, on which AWS's own
tools are built, reads the rest: a profile's keys, role, single sign-on or `credential_process`, and its region,
endpoint and CA bundle. As in those tools, a variable overrides the profile.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import ConfigError
from .faults import PROFILE_FAILED

# botocore gives out no key that has less than this left. obstore asks again shortly before the end.
_KEY_LIFETIME = timedelta(minutes=10)
# These would make a request while the cache is being opened. obstore asks the same sources, in the background.
_MACHINE_ROLES = ("container-role", "iam-role")


@dataclass(frozen=True)
class AwsSettings:
    """What obstore is to be told, beyond what it reads from the environment itself."""

    store_options: dict[str, Any] = field(default_factory=dict)
    client_options: dict[str, Any] = field(default_factory=dict)


def require_address(value: str, name: str) -> None:
    if not re.fullmatch(r"https?://[!-.0-?A-~]+(/[!-~]*)?", value):  # A host has no "/" or "@".
        raise ConfigError(f"{name} must be an address such as https://host:port")


def aws_settings() -> AwsSettings:
    from botocore import exceptions

    try:
        return _read_settings()
    except ConfigError:
        raise
    except (exceptions.ProfileNotFound, exceptions.ConfigParseError, exceptions.PartialCredentialsError) as error:
        cause = str(error)  # These name a profile, a file or a variable, and quote no value.
    except (exceptions.BotoCoreError, OSError, ValueError) as error:
        cause = f"the profile failed with {type(error).__name__}; `aws sts get-caller-identity` may say why"
    # Outside of the handlers, so that it has no context that quotes a key.
    raise ConfigError(f"there are no usable credentials for S3: {cause}")


def _read_settings() -> AwsSettings:
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.session import Session

    session = Session()
    profile = session.get_scoped_config()
    settings = AwsSettings()

    for source in _MACHINE_ROLES:
        session.get_component("credential_provider").remove(source)
    credentials = session.get_credentials()
    if credentials and credentials.method != "env":
        settings.store_options["credential_provider"] = partial(_current_keys, credentials)

    if "region" in profile and not os.environ.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"}:
        settings.store_options["region"] = profile["region"]

    endpoint = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
    if endpoint and "AWS_ENDPOINT" not in os.environ:  # That variable is obstore's own, which botocore does not know.
        require_address(endpoint, "the AWS profile's endpoint_url")
        settings.store_options["endpoint"] = endpoint

    if bundle := session.get_config_variable("ca_bundle"):
        settings.client_options["root_certificate"] = _read_certificates(Path(bundle).expanduser())
    return settings


def _read_certificates(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the AWS CA bundle {path}: {error.strerror}") from None
    first = content.find(b"-----BEGIN CERTIFICATE-----")
    if first < 0:
        raise ConfigError(f"the AWS CA bundle {path} has no certificate in PEM form")
    return content[first:]


def _current_keys(credentials: Any) -> dict[str, Any]:
    """obstore calls this on a thread of its own. botocore renews keys that are about to expire."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        keys = credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError, OSError, RuntimeError, ValueError):
        raise RuntimeError(PROFILE_FAILED) from None
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + _KEY_LIFETIME,
    }
