"""Credentials, certificates, and stores that differ from S3."""

import json
import os
import shutil
import ssl
import subprocess
import sys
import time

import pytest

from strata_tiers import ConfigError, StorageError

from ..support import s3
from ..support.engine import tokens
from ..support.machines import share
from ..support.network import Network

KEYS = f"aws_access_key_id = {s3.KEY_ID}\naws_secret_access_key = {s3.SECRET}\n"
WRONG_KEYS = "aws_access_key_id = wrong\naws_secret_access_key = wrong\n"
IDS = tokens(40)


@pytest.fixture
def profiles(bucket, monkeypatch, tmp_path):
    """Writes ~/.aws, and leaves no other setting."""

    def profiles(config, credentials="", **variables):
        folder = tmp_path / "home/.aws"
        folder.mkdir(parents=True)
        (folder / "config").write_text(config.replace("URL", bucket.network.url))
        (folder / "credentials").write_text(credentials)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        # If a fault of ours lost the profile, the client would ask these for the machine's role, and for the bucket.
        safety = {"AWS_METADATA_ENDPOINT": bucket.network.url, "HTTPS_PROXY": bucket.network.url}
        for name, value in {"HOME": str(tmp_path / "home"), **safety, **variables}.items():
            monkeypatch.setenv(name, value)

    return profiles


def works(machine):
    """Whether one machine can upload a conversation and another restore it."""
    share(machine(), IDS)
    return machine().reach(IDS) == len(IDS)


def test_the_default_profile(profiles, machine):
    profiles("[default]\nregion = us-east-1\nendpoint_url = URL\n", f"[default]\n{KEYS}")
    assert works(machine)


def test_a_named_profile_with_its_region_and_an_endpoint_for_s3(bucket, profiles, machine):
    config = "[profile kv]\nregion = eu-north-1\nservices = own\n[services own]\ns3 =\n  endpoint_url = URL\n"
    profiles(config, f"[default]\n{WRONG_KEYS}[kv]\n{KEYS}", AWS_PROFILE="kv")
    assert works(machine)
    assert all("/eu-north-1/" in request.headers["Authorization"] for request in bucket.network.take())


def test_variables_override_the_profile(bucket, profiles, machine):
    variables = {name: value for name, value in s3.environment(bucket.network.url).items() if "FILE" not in name}
    profiles(
        "[default]\nregion = eu-north-1\nendpoint_url = http://127.0.0.1:9\n", f"[default]\n{WRONG_KEYS}", **variables
    )
    assert works(machine)
    assert all("/us-east-1/" in request.headers["Authorization"] for request in bucket.network.take())


def credential_process(tmp_path, program):
    """The text of a profile that gets its keys by running this Python program."""
    script = tmp_path / "keys.py"
    script.write_text(program)
    return f"[default]\nendpoint_url = URL\ncredential_process = {sys.executable} {script}\n"


def test_keys_from_a_program_are_renewed_when_they_expire(profiles, machine, tmp_path):
    first = {"Version": 1, "AccessKeyId": "old", "SecretAccessKey": "old", "Expiration": "2001-01-01T00:00:00Z"}
    second = {
        "Version": 1,
        "AccessKeyId": s3.KEY_ID,
        "SecretAccessKey": s3.SECRET,
        "Expiration": "2999-01-01T00:00:00Z",
    }
    keys = tmp_path / "keys.json"
    keys.write_text(json.dumps(first))
    profiles(credential_process(tmp_path, f"print(open({str(keys)!r}).read())"))
    engine = machine()
    with pytest.raises(StorageError, match="the AWS profile gave no keys"):
        share(engine, IDS)
    keys.write_text(json.dumps(second))
    share(engine, IDS)
    assert machine().reach(IDS) == len(IDS)


@pytest.mark.parametrize(
    ("config", "variables", "message"),
    [
        ("", {"AWS_PROFILE": "nobody"}, r"profile \(nobody\) could not be found"),
        ("no section = hunter2\n", {}, "Unable to parse config file"),
        ("[default]\naws_access_key_id = hunter2\n", {}, "missing: aws_secret_access_key"),
        (f"[default]\n{KEYS}endpoint_url = 127.0.0.1:9\n", {}, "endpoint_url must be an address"),
        (f"[default]\n{KEYS}endpoint_url = URL\nca_bundle = /no/such.pem\n", {}, "cannot read the AWS CA bundle"),
        (f"[default]\n{KEYS}endpoint_url = URL\n", {"AWS_CA_BUNDLE": __file__}, "no certificate in PEM form"),
        (None, {}, "the profile failed with CredentialRetrievalError"),
    ],
)
def test_a_wrong_profile_is_refused_and_not_quoted(profiles, machine, tmp_path, config, variables, message):
    if config is None:
        config = credential_process(tmp_path, "exit('hunter2')")
    profiles(config, **variables)
    with pytest.raises(ConfigError, match=message) as raised:
        machine()
    assert "hunter2" not in str(raised.value)
    assert "hunter2" not in str(raised.value.__context__)
    assert list(tmp_path.glob("kv*")) == []


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl on PATH")
def test_a_private_ca(bucket, s3_port, monkeypatch, run, tmp_path):
    def certify(name, *more):
        request = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
        subprocess.run([*request.split(), *more], check=True, capture_output=True, cwd=tmp_path)

    certify("ca")
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    certify("store", "-CA", "ca.pem", "-CAkey", "ca.key", *extensions)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "store.pem", tmp_path / "store.key")
    with Network(s3_port, tls) as network:
        monkeypatch.setenv("AWS_ENDPOINT_URL", network.url)
        assert "set AWS_CA_BUNDLE" in run("doctor", bucket.url, code=1)["remote"]["why"]
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        assert run("doctor", bucket.url)["remote"]["mode"] == "ok"


def test_a_store_without_conditional_writes(bucket, machine, monkeypatch, run):
    def refuse_conditions(request):
        return 501 if "If-Match" in request.headers or "If-None-Match" in request.headers else None

    bucket.network.fault = refuse_conditions
    assert "AWS_CONDITIONAL_PUT=disabled" in run("doctor", bucket.url, code=1)["remote"]["why"]
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    assert run("doctor", bucket.url)["remote"]["conditional_writes"] is False
    engine = machine()
    chats = [tokens(100) + tokens(60, seed) for seed in (1, 2)]
    share(engine, chats[0][:70])
    for ids in chats:
        share(engine, ids)
    assert [machine().reach(ids) for ids in chats] == [160, 160]


def test_a_store_that_takes_one_write_a_second_to_an_object(bucket, machine, run):
    written_at = {}

    def throttle(request):
        if request.method == "PUT":
            if time.monotonic() < written_at.get(request.path, 0) + 1:
                return 429
            written_at[request.path] = time.monotonic()
        return None

    chats = [tokens(20) + tokens(20, seed) for seed in (1, 2, 3)]
    bucket.network.fault = throttle
    assert run("doctor", bucket.url)["remote"]["conditional_writes"]
    with machine() as engine:
        for ids in chats:
            engine.park(ids)
    assert engine.close().unsent_conversations == 0
    assert [machine().reach(ids) for ids in chats] == [40] * 3
