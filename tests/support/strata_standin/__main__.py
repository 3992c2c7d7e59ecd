"""The web server, which stays up while the engine proper is unloaded, has crashed or has yet to be loaded."""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

from .apis import APIS, Answer, event, prompt_of
from .engine import Engine, Refused, Settings

# The engine proper is a process in Strata. This one only waits for the server to end. A test kills it for a crash.
CHILD = "import sys; sys.stdin.read()  # The engine proper."


class Failure(Exception):
    """Its arguments are a status and a message."""


def now():
    """Strata gives whole seconds. A stand-in starts and loads in less than one, so it gives milliseconds."""
    return int(1000 * time.time())


class Service:
    def __init__(self, options, config):
        self.key = options.api_key or config.get("api_key", "")
        self.slots = options.slot_save_path or config.get("slot_save_path")
        self.settings = Settings(**config.get("stand_in", {}))
        flags = dict(zip(config.get("args", []), config.get("args", [])[1:], strict=False))
        self.is_parking = int(flags.get("--conversation-cache-mib", 0)) > 0
        self.parking_slots = int(flags.get("--conversation-cache-slots", 4)) if self.is_parking else 0
        self.started, self.last_request_at, self.requests, self.read_tokens = now(), None, 0, 0
        self.lock = threading.RLock()
        self.engine = self.child = None
        self.is_unloaded, self.has_been_loaded = True, False

    @property
    def is_loaded(self):
        return self.child is not None and self.child.poll() is None

    def load(self):
        self.last_request_at = now()
        with self.lock:
            if not self.is_loaded:
                self.child = subprocess.Popen([sys.executable, "-I", "-S", "-c", CHILD], stdin=subprocess.PIPE)
                self.engine = Engine(self.settings, self.parking_slots)
                self.is_unloaded, self.has_been_loaded = False, True
        return {"status": "loaded"}

    def unload(self):
        with self.lock:
            if self.is_loaded:
                self.child.communicate()
                self.is_unloaded = True
        return {"status": "unloaded"}

    def unload_when_idle(self, seconds):
        while True:
            time.sleep(seconds / 10)
            with self.lock:
                if now() - (self.last_request_at or self.started) > 1000 * seconds:
                    self.unload()

    def props(self):
        if not self.is_loaded and not self.is_unloaded:
            raise Failure(503, "the engine is not running")
        props = {"default_generation_settings": {"n_ctx": 262144}, "total_slots": 1, "model_alias": "flash-next"}
        props |= {"models_autoload": True, "is_sleeping": not self.is_loaded}
        if self.has_been_loaded:
            props |= {"model_path": "flash-next", "build_info": f"Strata {self.settings.version}"}
        return props

    def status(self):
        activity = {"requests": self.requests, "last_request_at": self.last_request_at}
        return {"service": "strata", "loaded": self.is_loaded, "started": self.started, "activity": activity}

    def metrics(self):
        parked = len(self.engine.parked) if self.is_loaded else 0
        return {"conversation_cache": {"enabled": self.is_parking, "parked": parked}, "read_tokens": self.read_tokens}

    def prompt(self, api, body):
        try:
            return prompt_of(api.messages(body), body.get("tools"), self.settings.drops_thinking)
        except (KeyError, TypeError) as error:
            raise Failure(400, f"malformed request: {error!r}") from error

    def answer(self, api, body):
        prompt = self.prompt(api, body)
        if body.get("fail"):
            raise Failure(500, "it was asked to fail")
        with self.lock:
            self.load()
            answer = Answer(len(prompt), *self.engine.answer(prompt))
            self.requests += 1
            self.read_tokens += answer.read
            return answer

    def slot_action(self, slot, action, name):
        if not self.slots:
            raise Failure(501, "slot save/restore is off")
        if slot != "0" or action not in ("save", "restore") or name.startswith(".") or "/" in name or len(name) > 200:
            raise Failure(400, "bad slot, action or filename")
        path = Path(self.slots, name)
        if action == "restore" and not path.exists():
            raise Failure(404, "no such file")
        with self.lock:
            if not self.is_loaded:
                raise Failure(503, "the model is not loaded")
            self.last_request_at = now()
            try:
                return getattr(self.engine, action)(path)
            except Refused as refusal:
                raise Failure(400, str(refusal)) from refusal


class Handler(BaseHTTPRequestHandler):
    def check_key(self):
        given = self.headers.get("authorization", "").removeprefix("Bearer ") or self.headers.get("x-api-key")
        if service.key and given != service.key:
            raise Failure(401, "missing or wrong API key")

    def get(self, path, query):
        if path == "/health":
            return {"status": "ok", "service": "strata", "loaded": service.is_loaded}
        routes = {"/props": service.props, "/v1/status": service.status, "/metrics": service.metrics}
        if path not in routes:
            raise Failure(404, "not found")
        self.check_key()
        return routes[path]()

    def post(self, path, query):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.check_key()
        body = json.loads(content or "{}")
        if path in APIS:
            self.pause_s = body.get(
                "pause_s", 0
            )  # So that a test can hang up, between a stream's events or before a body.
            if body.get("fail") and body.get("stream"):  # Strata sends a stream's headers before it runs the request.
                return [event({"error": {"message": "it was asked to fail"}}), "data: [DONE]\n\n"]
            answer = service.answer(APIS[path], body)
            time.sleep(0 if body.get("stream") else self.pause_s)
            return APIS[path].events(answer) if body.get("stream") else APIS[path].body(answer)
        if path == "/v1/messages/count_tokens":
            return {"input_tokens": len(service.prompt(APIS["/v1/messages"], body))}
        controls = {"/load": service.load, "/unload": service.unload}
        control = controls.get(path.removeprefix("/v1"))
        if not control and not path.startswith("/slots/"):
            raise Failure(404, "not found")
        if not self.headers.get("content-type", "").startswith("application/json"):
            raise Failure(415, "send application/json")
        if control:
            return control()
        return service.slot_action(path.removeprefix("/slots/"), query.get("action", [""])[0], body.get("filename", ""))

    def respond(self):
        path, _, query = self.path.partition("?")
        try:
            status, result = 200, getattr(self, self.command.lower())(path.rstrip("/"), parse_qs(query))
        except Failure as failure:
            status, result = failure.args[0], {"error": {"message": failure.args[1]}}
        self.send_response(status)
        is_stream = isinstance(result, list)
        self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
        pieces = result if is_stream else [json.dumps(result)]
        if not is_stream:
            self.send_header("Content-Length", len(pieces[0]))
        self.end_headers()
        with suppress(ConnectionError):
            for piece in pieces:
                self.wfile.write(piece.encode())
                time.sleep(self.pause_s if is_stream else 0)

    do_GET = do_POST = respond

    def log_message(self, *arguments):
        pass


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--engine", choices=["strata"], required=True)
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--host", choices=["127.0.0.1"], default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8095)
    parser.add_argument("--api-key", default=os.environ.get("STRATA_API_KEY"))
    parser.add_argument("--slot-save-path")
    parser.add_argument("--idle-unload", type=float)
    parser.add_argument("--lazy", action="store_true")
    return parser.parse_args()


if __name__ == "__main__":
    options = parse_arguments()
    config = json.loads(options.config.read_text("utf-8-sig"))
    service = Service(options, config)
    if not (options.lazy or config.get("lazy_load")):
        service.load()
    if seconds := options.idle_unload or config.get("idle_unload_s"):
        threading.Thread(target=service.unload_when_idle, args=[seconds], daemon=True).start()
    server = ThreadingHTTPServer((options.host, options.port), Handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        server.serve_forever(poll_interval=0.1)
