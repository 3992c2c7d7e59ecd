"""Stands in for `serve`: it records each request, and answers the three chat routes with their streamed events."""

import json
import sys
import threading
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "/models/tiny.gguf"  # Newer builds of llama-server name a model by its path.
CONTEXT_TOKENS = 65536
THOUGHT = "The mock thinks."
ANSWER = "The mock answers."


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # With its query.
    headers: dict[str, str]  # The names are in lower case.
    body: dict

    @property
    def route(self):
        return self.path.partition("?")[0]

    @property
    def is_chat(self):
        return self.method == "POST" and self.route in _EVENTS

    @property
    def tool_names(self):
        """Each API has the name in a place of its own, and Codex puts some tools into a namespace."""
        names = set()
        for tool in self.body.get("tools") or []:
            for each in tool.get("tools", [tool]):
                names.add(each.get("function", each).get("name"))
        return names


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict
    namespace: str | None = None


@dataclass(frozen=True)
class Page:
    """The answer to a GET. A body of bytes is sent as it is, and any other as JSON."""

    body: object
    status: int = 200
    location: str | None = None


def _new_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex}"


def _anthropic_events(call, prompt_tokens):
    usage = {"input_tokens": prompt_tokens, "output_tokens": 5}
    message = {"id": _new_id("msg"), "type": "message", "role": "assistant", "model": MODEL, "content": []}
    yield {"type": "message_start", "message": message | {"usage": usage}}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}}
    yield {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": THOUGHT}}
    yield {"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": ""}}
    yield {"type": "content_block_stop", "index": 0}
    if call:
        block = {"type": "tool_use", "id": _new_id("call"), "name": call.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
    else:
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": ANSWER}
    yield {"type": "content_block_start", "index": 1, "content_block": block}
    yield {"type": "content_block_delta", "index": 1, "delta": delta}
    yield {"type": "content_block_stop", "index": 1}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage}
    yield {"type": "message_stop"}


def _responses_events(call, prompt_tokens):
    thought = {"type": "reasoning", "id": _new_id("rs"), "summary": [], "encrypted_content": ""}
    thought["content"] = [{"type": "reasoning_text", "text": THOUGHT}]
    if call:
        item = {"type": "function_call", "id": _new_id("fc"), "call_id": _new_id("call"), "name": call.name}
        item["arguments"] = json.dumps(call.arguments)
        if call.namespace:
            item["namespace"] = call.namespace
    else:
        item = {"type": "message", "id": _new_id("msg"), "role": "assistant"}
        item["content"] = [{"type": "output_text", "text": ANSWER}]
    response = {"id": _new_id("resp"), "object": "response"}
    usage = {"input_tokens": prompt_tokens, "output_tokens": 5, "total_tokens": prompt_tokens + 5}
    yield {"type": "response.created", "response": response}
    yield {"type": "response.output_item.done", "item": thought}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": response | {"output": [thought, item], "usage": usage}}


def _chat_events(call, prompt_tokens):
    chunk = {"id": _new_id("chatcmpl"), "object": "chat.completion.chunk", "created": 0, "model": MODEL}
    if call:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        delta = {"tool_calls": [{"index": 0, "id": _new_id("call"), "type": "function", "function": function}]}
    else:
        delta = {"content": ANSWER}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 5, "total_tokens": prompt_tokens + 5}
    yield chunk | {"choices": [{"index": 0, "delta": {"role": "assistant", "reasoning_content": THOUGHT}}]}
    yield chunk | {"choices": [{"index": 0, "delta": delta}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls" if call else "stop"}]}
    yield chunk | {"choices": [], "usage": usage}


_EVENTS = {"/v1/messages": _anthropic_events, "/v1/responses": _responses_events, "/v1/chat/completions": _chat_events}


class MockServer(ThreadingHTTPServer):
    """A test sets `pages`, `calls` and `prompt_tokens`, and reads `requests`."""

    def __init__(self, key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = key
        self.requests = []
        self.pages = {
            "/v1/models": Page({"data": [{"id": MODEL}]}),
            "/props": Page({"default_generation_settings": {"n_ctx": CONTEXT_TOKENS}}),
        }
        self.calls = []  # Each is the reply to the next chat that offers its tool.
        self.prompt_tokens = []  # Each is the length that the next reply reports for its prompt, in place of 100.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client hangs up on the requests that it no longer needs."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = json.loads(content) if content.startswith(b"{") else {}
        request = Request(self.command, self.path, headers, body)
        self.server.requests.append(request)
        # As on llama-server, the list of models needs no key.
        if request.route != "/v1/models" and not self.has_the_key():
            self.send_page(Page({"error": {"message": "Invalid API Key"}}, 401))
        elif request.is_chat:
            self.send_events(request)
        else:
            self.send_page(self.server.pages.get(self.path, Page({"error": {"message": "File Not Found"}}, 404)))

    do_GET = do_HEAD = do_POST = do_CONNECT = respond

    def has_the_key(self):
        given = self.headers.get("authorization", "").removeprefix("Bearer ") or self.headers.get("x-api-key")
        return self.server.key is None or given == self.server.key

    def send_page(self, page):
        self.send_response(page.status)
        self.send_header("Content-Type", "application/json")
        if page.location:
            self.send_header("Location", page.location)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(page.body if isinstance(page.body, bytes) else json.dumps(page.body).encode())

    def send_events(self, request):
        calls = self.server.calls
        call = calls.pop(0) if calls and calls[0].name in request.tool_names else None
        prompt_tokens = self.server.prompt_tokens.pop(0) if self.server.prompt_tokens else 100
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in _EVENTS[request.route](call, prompt_tokens):
            if "type" in event:
                self.wfile.write(f"event: {event['type']}\n".encode())
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        if request.route == "/v1/chat/completions":
            self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass
