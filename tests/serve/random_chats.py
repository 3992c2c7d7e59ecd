"""A few chats that change at random, as clients change them, and their requests. random_requests.py sends those."""

from dataclasses import dataclass

from ..support import servers
from ..support.servers import TOP_LOGPROBS
from .chats import TOOLS

# In bytes, which are tokens. Without --idle, a save is overdue only in a chat of more than 2,000.
_LONGEST_CHAT, _LONGEST_CHAT_WITHOUT_IDLE = 1400, 2900
_MOST_CHATS = 5


@dataclass
class Chat:
    key: str
    messages: list
    has_tools: bool = False
    is_raw: bool = False  # The client renders it itself, for /completion.
    adapter_scale: float | None = None
    reply: str | None = None  # To its last messages.
    session: str = ""


@dataclass(frozen=True)
class Call:
    path: str
    body: dict
    key: str
    chat: Chat | None = None
    # The same as a chat completion, for a route whose reply has no logprobs.
    with_logprobs: dict | None = None


def _rendered(chat):
    """As a host does that has its own template. It drops the opening of the model's thinking from earlier turns."""
    turns = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in chat.messages)
    return f"{turns}<|im_start|>assistant\n<think>\n\n</think>\n\n"


class RandomChats:
    def __init__(self, scenario, rng, events, is_ik):
        """Each kind of change is counted in `events`."""
        self.scenario, self.rng, self.events, self.is_ik = scenario, rng, events, is_ik
        self.keys = [f"key{number}" for number in range(scenario.keys)]
        self.systems = [self.text(length) for length in (40, 250, 600 if scenario.idle_s is not None else 1900)]
        self.chats = []

    def text(self, length):
        return servers.text(length, self.rng.random())

    def user(self):
        return {"role": "user", "content": self.text(self.rng.choice([5, 30, 30, 120, 350]))}

    def new_chat(self):
        rng = self.rng
        system = [{"role": "system", "content": rng.choice(self.systems)}] if rng.random() < 0.8 else []
        chat = Chat(rng.choice(self.keys), [*system, self.user()])
        chat.has_tools, chat.is_raw = rng.choices([(False, False), (True, False), (False, True)], [5, 3, 1])[0]
        if self.scenario.has_adapter:
            chat.adapter_scale = rng.choice([None, 0.0, 0.5])
        if self.scenario.names_sessions:
            chat.session = rng.choice("abcd")
        self.chats = [*self.chats[-(_MOST_CHATS - 1) :], chat]
        return chat

    def go_on(self, chat):
        if chat.messages[-1]["role"] != "assistant":
            chat.messages.append({"role": "assistant", "content": chat.reply or "no"})
        chat.messages.append(self.user())

    def use_tool(self, chat):
        if not chat.has_tools or chat.messages[-1]["role"] == "assistant":
            return self.go_on(chat)
        call = {"id": f"c{len(chat.messages)}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        thought = {"reasoning_content": self.text(40)} if self.rng.random() < 0.7 else {}
        chat.messages.append({"role": "assistant", "content": chat.reply or "", "tool_calls": [call], **thought})
        chat.messages.append({"role": "tool", "tool_call_id": call["id"], "content": self.user()["content"]})

    def edit(self, chat):
        """Change the end of a user's message, or cut a piece out of its middle, and perhaps drop what follows it."""
        places = [index for index, message in enumerate(chat.messages) if message["role"] == "user"]
        index = self.rng.choice([places[-1], self.rng.choice(places)])
        old = chat.messages[index]["content"]
        start, end = sorted(self.rng.randrange(len(old)) for _ in range(2))
        new = self.rng.choice([old[:start] + self.text(20), old[:start] + old[end:]])
        later = chat.messages[index + 1 :] if self.rng.random() < 0.3 else []
        chat.messages[index:] = [{"role": "user", "content": new.strip()}, *later]

    def continue_reply(self, chat):
        if chat.reply and not chat.is_raw and not chat.has_tools and chat.messages[-1]["role"] == "user":
            chat.messages.append({"role": "assistant", "content": chat.reply})

    def repeat(self, chat):
        pass

    def next_chat(self):
        """Mostly the last one, changed in some way."""
        if not self.chats or self.rng.random() < 0.1:
            self.events["new chat"] += 1
            return self.new_chat()
        chat = self.chats[-1] if self.rng.random() < 0.6 else self.rng.choice(self.chats)
        if len(_rendered(chat)) > (_LONGEST_CHAT_WITHOUT_IDLE if self.scenario.idle_s is None else _LONGEST_CHAT):
            self.chats.remove(chat)
            return self.next_chat()
        self.events["switch"] += chat is not self.chats[-1]
        self.chats.remove(chat)
        self.chats.append(chat)
        changes = {self.go_on: 8, self.use_tool: 8, self.edit: 4, self.repeat: 3, self.continue_reply: 1}
        change = self.rng.choices(list(changes), list(changes.values()))[0]
        self.events[change.__name__.replace("_", " ")] += 1
        change(chat)
        return chat

    def call_for(self, chat, tokens=None):
        tokens = tokens or self.rng.choice([1, 1, 1, 4, 4, 4, 8, 8, 8, 8, 8, 70])
        common = {"temperature": 0}
        if chat.adapter_scale is not None:
            common["lora"] = [{"id": 0, "scale": chat.adapter_scale}]
        if chat.is_raw:
            body = {"prompt": _rendered(chat), "n_predict": tokens, "n_probs": TOP_LOGPROBS}
            return Call("/completion", common | body, chat.key, chat)
        messages = list(chat.messages)
        body = common | {"messages": messages, "max_tokens": tokens, "logprobs": True, "top_logprobs": TOP_LOGPROBS}
        if chat.has_tools:
            return Call("/v1/chat/completions", body | {"tools": TOOLS}, chat.key, chat)
        path = self.rng.choice(["/v1/chat/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"])
        if path == "/v1/messages" and chat.adapter_scale is None:
            system = {"system": messages[0]["content"]} if messages[0]["role"] == "system" else {}
            own = {"messages": messages[len(system) :], "max_tokens": tokens, **system}
            return Call(path, common | own, chat.key, chat, body)
        if path == "/v1/responses" and messages[-1]["role"] == "user":
            items = [{"type": "message", **message} for message in messages]
            for item in items:
                if self.is_ik and item["role"] == "assistant":  # It takes a reply only in this form.
                    item["content"] = [{"type": "output_text", "text": item["content"]}]
            return Call(path, common | {"input": items, "max_output_tokens": tokens}, chat.key, chat, body)
        return Call("/v1/chat/completions", body, chat.key, chat)
