"""A bucket's URL, bandwidth and credentials: mistakes are named, and secrets are never quoted."""

import logging
import traceback

import pytest

from strata_tiers import Config, ConfigError, StorageError
from strata_tiers.remote.client.faults import fault_of

from ..support import s3
from ..support.engine import CHUNK, tokens
from ..support.machines import share


def test_the_bandwidth_cap_paces_each_object(machine, monkeypatch):
    pauses = []
    engine = machine(remote_bandwidth="4 KiB/s")
    monkeypatch.setattr(
        "strata_tiers.remote.client.requests.Requests.pause", lambda self, seconds: pauses.append(seconds)
    )
    share(engine, tokens(10 * CHUNK))
    assert sum(pause > 0.5 for pause in pauses) == 10
    assert max(pauses) < 1.2


def test_no_key_is_in_a_log_an_error_or_a_file(bucket, machine, monkeypatch, caplog, capsys, run):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "test-token")
    bucket.network.fault = lambda request: 403
    engine = machine()
    ids = tokens(100)
    engine.restore(ids)
    with pytest.raises(StorageError) as raised:
        share(engine, ids)
    engine.close()
    reports = [run(command, bucket.url, code=1) for command in ("ls", "doctor")]
    text = "".join([*traceback.format_exception(raised.value), caplog.text, *capsys.readouterr(), str(reports)])
    text += "".join(path.read_text("latin-1") for path in engine.config.directory.iterdir())
    assert "access was denied" in caplog.text
    assert [secret for secret in (s3.KEY_ID, s3.SECRET, "test-token") if secret in text] == []
    assert "sig=" not in str(fault_of(OSError("Error performing GET https://host/x?sig=abc"), "az://container"))


def test_a_bucket_that_does_not_exist_is_named(machine, caplog):
    assert machine(remote="s3://no-such-bucket").reach(tokens(100)) == 0
    assert "cannot use s3://no-such-bucket: there is no such bucket" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:9000", "AWS_ENDPOINT_URL must be an address"),
        ("AWS_ACCESS_KEY_ID", "test\r", "AWS_ACCESS_KEY_ID has a space, a line end"),
        ("AWS_SECRET_ACCESS_KEY", None, "no usable credentials"),
    ],
)
def test_a_wrong_environment_is_refused_at_the_start(machine, monkeypatch, name, value, message):
    if value is None:
        monkeypatch.delenv(name)
    else:
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        machine()


@pytest.mark.parametrize("url", ["s3://bucket/a/b", " S3://bucket/a//b/ ", "s3://bucket/a/b\r\n"])
def test_a_url_as_people_type_it(url):
    assert Config(remote=url).remote == "s3://bucket/a/b"


@pytest.mark.parametrize(
    "url", ["", "bucket", "s3://", "s3://id:hunter2@bucket", "az://c?sig=hunter2", "https://host/b", "s3://b/../a", 7]
)
def test_a_wrong_url_is_refused_and_not_quoted(url):
    with pytest.raises(ConfigError, match="remote") as raised:
        Config(remote=url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("rate", ["100Mb/s", "100 Mbit/s", "100mbps", 0])
def test_a_bandwidth_in_bits_or_of_nothing_is_refused(rate):
    with pytest.raises(ConfigError, match=r"looks like bits|cannot be 0"):
        Config(remote_bandwidth=rate)
