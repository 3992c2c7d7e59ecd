"""Stands in for Strata, from its documented routes and the checks that it makes of a session file. It is not Strata.

Its KV is a hash for each character of a prompt, and its reply a hash of the KV, so a wrong byte changes the reply.
Run it as: port, slot folder (or -), key, engine version.
"""

import hashlib
import json
import os
import struct
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import xxhash

HEADER = struct.Struct("<8sI4xQQQ16x")
MODEL, ROW_BYTES = 0x5EED, 64


class Engine:
    def __init__(self, version):
        self.config, self.started, self.text, self.kv = xxhash.xxh64_intdigest(version.encode()), time.time(), b"", b""

    def answer(self, messages):
        prompt = "".join(f"<{each['role']}>{each['content']}" for each in messages).encode()
        reused = len(os.path.commonprefix([prompt[:-1], self.text]))
        self.text, self.kv = prompt[:reused], self.kv[: reused * ROW_BYTES]
        self.read(prompt[reused:])
        self.read(b"<assistant>" + (reply := hashlib.sha256(self.kv).hexdigest()[:12]).encode())
        timings = {"cache_n": reused, "prompt_n": len(prompt) - reused, "predicted_n": 23}
        return {"choices": [{"message": {"role": "assistant", "content": reply}}], "timings": timings}

    def read(self, text):
        for byte in text:
            self.kv += hashlib.sha512(self.kv[-ROW_BYTES:] + bytes([byte])).digest()
        self.text += text

    def save(self, path):
        payload = self.text + self.kv
        header = HEADER.pack(b"STRSESS\1", 1, MODEL, self.config, len(payload))
        data = header + xxhash.xxh64_digest(header) + payload + xxhash.xxh64_digest(payload) + b"STRSEND\1"
        return {"n_saved": len(self.text), "n_written": path.write_bytes(data)}

    def restore(self, path):
        data = path.read_bytes()
        magic, version, model, config, length = HEADER.unpack_from(data.ljust(64))
        checks = {
            "not a regular file with one name": not path.is_symlink() and path.stat().st_nlink == 1,
            "size": len(data) >= 80,
            "magic": magic == b"STRSESS\1",
            "header hash": data[56:64] == xxhash.xxh64_digest(data[:56]),
            "version": version == 1,
            "model fingerprint": model == MODEL,
            "config fingerprint": config == self.config,
            "payload length": len(data) == 80 + length,
            "payload hash": data[-16:-8] == xxhash.xxh64_digest(data[64:-16]),
            "end mark": data.endswith(b"STRSEND\1"),
        }
        if failed := [name for name, passed in checks.items() if not passed]:
            raise ValueError(failed[0])
        tokens = length // (ROW_BYTES + 1)
        self.text, self.kv = data[64 : 64 + tokens], data[64 + tokens : -16]
        return {"n_restored": tokens, "n_read": len(data)}


class Handler(BaseHTTPRequestHandler):
    def route(self):
        path, _, query = self.path.partition("?")
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        public = {"/health": {}, "/props": {"build_info": "Strata 1.0", "model_path": "flash-next"}}
        if path in public:
            return 200, public[path]
        if key and self.headers.get("authorization") != f"Bearer {key}":
            return 401, "key"
        if path == "/v1/status":
            return 200, {"started": engine.started}
        if path == "/v1/chat/completions" and body.get("fail"):
            return 500, "it was asked to fail"
        if path == "/v1/chat/completions":
            return (400, "unknown field") if "id_slot" in body else (200, engine.answer(body["messages"]))
        if path != "/slots/0":
            return 404, "no route"
        action, name = query.split("&")[0].removeprefix("action="), body["filename"]
        if folder == "-":
            return 501, "off"
        if action not in ("save", "restore") or name.startswith(".") or "/" in name or len(name) > 200:
            return 400, "bad action or name"
        try:
            return 200, getattr(engine, action)(Path(folder, name))
        except FileNotFoundError:
            return 404, "no file"
        except ValueError as error:
            return 400, str(error)

    def respond(self):
        status, body = self.route()
        content = json.dumps(body if status == 200 else {"error": {"message": body}}).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = respond


if __name__ == "__main__":
    port, folder, key, version = sys.argv[1:]
    engine = Engine(version)
    HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
