"""The three chat APIs: from a request to a prompt, and from an answer to a body or to a stream's events."""

import json
from dataclasses import dataclass


@dataclass
class Message:
    role: str
    text: str = ""
    thinking: str = ""


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    reused: int
    thinking: str
    text: str

    @property
    def read(self):
        return self.prompt_tokens - self.reused

    @property
    def tokens(self):
        return len(self.thinking) + len("</think>") + len(self.text) + 1


def text_of(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or [])


def prompt_of(messages, tools, drops_thinking):
    """As Qwen's template does, it may show the model's thinking only since the user last spoke."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    pieces = [f"<tools>{json.dumps(tools)}"] if tools else []
    for index, message in enumerate(messages):
        shows_thinking = message.role == "assistant" and (index > last_user or not drops_thinking)
        thinking = f"<think>{message.thinking}</think>" if shows_thinking else ""
        pieces.append(f"<{message.role}>{thinking}{message.text}<end>")
    return "".join([*pieces, "<assistant><think>"]).encode()


def event(data, name=None):
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


def named_events(*events):
    return [event(data, data["type"]) for data in events]


class Chat:
    def messages(self, body):
        messages = []
        for each in body["messages"]:
            calls = "".join(json.dumps(call["function"]) for call in each.get("tool_calls") or [])
            messages.append(Message(each["role"], text_of(each["content"]) + calls, each.get("reasoning_content", "")))
        return messages

    def counts(self, answer):
        return {"timings": {"cache_n": answer.reused, "prompt_n": answer.read, "predicted_n": answer.tokens}}

    def body(self, answer):
        message = {"role": "assistant", "content": answer.text, "reasoning_content": answer.thinking}
        return {"choices": [{"message": message, "finish_reason": "stop"}]} | self.counts(answer)

    def events(self, answer):
        deltas = [{"reasoning_content": answer.thinking}, {"content": answer.text}]
        last = {"choices": [{"delta": {}, "finish_reason": "stop"}]} | self.counts(answer)
        return [*(event({"choices": [{"delta": delta}]}) for delta in deltas), event(last), "data: [DONE]\n\n"]


class Anthropic:
    def messages(self, body):
        messages = [Message("system", text_of(body["system"]))] if body.get("system") else []
        for each in body["messages"]:
            blocks = each["content"] if isinstance(each["content"], list) else []
            thinking = "".join(block.get("thinking", "") for block in blocks)
            messages.append(Message(each["role"], text_of(each["content"]), thinking))
        return messages

    def usage(self, answer):
        """All that it has read but one token counts as written to a cache."""
        cached = {"cache_creation_input_tokens": answer.read - 1, "cache_read_input_tokens": answer.reused}
        return {"input_tokens": 1, **cached, "output_tokens": answer.tokens}

    def body(self, answer):
        content = [{"type": "thinking", "thinking": answer.thinking}, {"type": "text", "text": answer.text}]
        return {"content": content, "stop_reason": "end_turn", "usage": self.usage(answer)}

    def events(self, answer):
        return named_events(
            {"type": "message_start", "message": {"usage": {"input_tokens": answer.prompt_tokens, "output_tokens": 0}}},
            {"type": "content_block_delta", "delta": {"type": "text_delta", "text": answer.text}},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": self.usage(answer)},
            {"type": "message_stop"},
        )


class Responses:
    def messages(self, body):
        messages = [Message("system", body["instructions"])] if body.get("instructions") else []
        for item in body["input"]:
            kind = item.get("type", "message")
            if kind.endswith("_output"):
                messages.append(Message("tool", text_of(item["output"])))
            elif kind == "additional_tools":
                messages.append(Message("system", json.dumps(item["tools"])))
            elif item.get("role", "assistant") != "assistant":
                messages.append(Message(item["role"], text_of(item["content"])))
            else:
                if messages[-1].role != "assistant":
                    messages.append(Message("assistant"))
                messages[-1].thinking += item.get("encrypted_content", "")
                if kind != "reasoning":
                    messages[-1].text += item.get("input") or item.get("arguments") or text_of(item["content"])
        return messages

    def body(self, answer):
        output = [
            {"type": "reasoning", "summary": [], "encrypted_content": answer.thinking},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": answer.text}]},
        ]
        usage = {"input_tokens": answer.prompt_tokens, "input_tokens_details": {"cached_tokens": answer.reused}}
        return {"output": output, "usage": usage | {"output_tokens": answer.tokens}}

    def events(self, answer):
        return named_events(
            {"type": "response.output_text.delta", "delta": answer.text},
            {"type": "response.completed", "response": self.body(answer)},
        )


APIS = {"/v1/chat/completions": Chat(), "/v1/messages": Anthropic(), "/v1/responses": Responses()}
