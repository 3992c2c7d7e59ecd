"""A real S3 server on loopback: SeaweedFS."""

import os
import random
import shutil
import socket
import subprocess
import urllib.request
import uuid
from contextlib import ExitStack, contextmanager, suppress

from .waiting import eventually

WEED = shutil.which("weed")
KEY_ID = "test-key-id"
SECRET = "test-secret-key"
BUCKET = "strata"
_GRPC_OFFSET = 10_000


def environment(endpoint):
    """With keys and an endpoint, a client never asks a cloud's metadata address."""
    return {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_REGION": "us-east-1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def _free_ports(count):
    """Each service also takes the port 10,000 higher. Both lie below those that the system hands out."""
    ports = []
    with ExitStack() as taken:
        while len(ports) < count:
            port = random.SystemRandom().randrange(12_000, 22_000)
            with suppress(OSError):
                for each in (port, port + _GRPC_OFFSET):
                    taken.enter_context(socket.create_server(("127.0.0.1", each)))
                ports.append(port)
    return ports


@contextmanager
def seaweed(folder):
    """Gives the S3 port, once there is a bucket."""
    s3, master, volume, filer = _free_ports(4)
    command = [
        WEED,
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-s3",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=1024",
        "-volume.max=32",
        f"-s3.port={s3}",
        f"-master.port={master}",
        f"-volume.port={volume}",
        f"-filer.port={filer}",
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_up():
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        with suppress(OSError):
            return opener.open(f"http://127.0.0.1:{s3}/healthz", timeout=5).status == 200

    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=os.environ | environment(""))
    try:
        eventually(is_up)
        order = f"s3.bucket.create -name {BUCKET}\n".encode()
        shell = [WEED, "shell", f"-master=127.0.0.1:{master}", f"-filer=127.0.0.1:{filer}"]
        subprocess.run(shell, input=order, check=True, capture_output=True, cwd=folder, timeout=60)
        for _ in range(3):  # A young server holds up one of its first writes for 20 s.
            Bucket(s3, None).store.put("first", bytes(5000))
        yield s3
    finally:
        process.kill()
        process.wait()


class Bucket:
    """A prefix of its own. Engines reach it through `network`, and the test goes straight to the server."""

    def __init__(self, port, network):
        import obstore.store

        self.url = f"s3://{BUCKET}/{uuid.uuid4().hex}"
        self.network = network
        self.store = obstore.store.from_url(
            self.url,
            endpoint=f"http://127.0.0.1:{port}",
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
        )

    def sizes(self, folder=""):
        return {each["path"]: each["size"] for each in self.store.list().collect() if f"/{folder}" in each["path"]}

    def get(self, name):
        return bytes(self.store.get(name).bytes())

    def harm(self, name, how):
        """`how` is "missing", "swapped", "flipped early", another "flipped ...", "truncated" or "empty"."""
        data = self.get(name)
        if how == "missing":
            return self.store.delete(name)
        if how == "swapped":
            folder = name.split("/")[2]
            data = self.get(next(other for other in self.sizes(folder) if other != name))
        elif how.startswith("flipped"):
            at = 20 if how == "flipped early" else len(data) - 1
            data = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        elif how == "truncated":
            data = data[:-1]
        elif how == "empty":
            data = b""
        self.store.put(name, data)
