"""A tiny model that behaves as an agent's does: it thinks, says a few words, and calls a tool.

Its replies are made of words of its own, each of which leads to the next. In some places there are two words to choose
from, and the whole prompt decides between them. So a reply shows whether the model had the right KV.
"""

import numpy as np

from . import gguf_models
from .gguf_models import CONTROL, WIDTH, WORDS

THINKING_TOKENS, TEXT_TOKENS = 40, 70
TOOL = "look"
# A request that stops at this gets an answer that calls no tool, and so ends the tool loop.
CALL_START = "<tool_call>"
_CALL = f'{{"name": "{TOOL}", "arguments": {{}}}}'
_CHOICE_EVERY = 7

# It has the shape of Qwen3.5's: the tools come first, and thinking is shown only since the user last spoke.
LENIENT_TEMPLATE = r"""
{%- macro words(message) -%}
  {%- if message.content is string -%}{{ message.content }}
  {%- else -%}{%- for part in message.content or [] -%}{{ part.text }}{%- endfor -%}{%- endif -%}
{%- endmacro -%}
{%- set latest = namespace(user=0) -%}
{%- for message in messages -%}
  {%- if message.role == "user" -%}{%- set latest.user = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{{- "<|im_start|>system\n" -}}
{%- for tool in tools or [] -%}{{ tool | tojson + "\n" }}{%- endfor -%}
{%- if messages[0].role == "system" -%}{{ words(messages[0]) }}{%- endif -%}
{{- "<|im_end|>\n" -}}
{%- for message in messages -%}
  {%- if message.role != "system" or not loop.first -%}
    {#- LATE -#}
    {{- "<|im_start|>" + message.role + "\n" -}}
    {%- if message.role == "assistant" and loop.index0 > latest.user -%}
      {{- "<think>" + (message.reasoning_content or "") + "</think>" -}}
    {%- endif -%}
    {{- words(message) -}}
    {%- for call in message.tool_calls or [] -%}
      {{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' -}}
      {{- call.function.arguments | tojson + "}</tool_call>" -}}
    {%- endfor -%}
    {{- "<|im_end|>\n" -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\n<think>" }}{%- endif -%}
"""
_REFUSAL = (
    '{%- if message.role == "system" -%}{{ raise_exception("A system message must be the first.") }}{%- endif -%}'
)
STRICT_TEMPLATE = LENIENT_TEMPLATE.replace("{#- LATE -#}", _REFUSAL)


def _words(name, count):
    """For each place in a text, the words that can stand there."""
    return [
        [f"[{name}{place}{end}]" for end in ("ab" if place % _CHOICE_EVERY == 3 else "a")] for place in range(count)
    ]


def agent_model(path, kind, template=LENIENT_TEMPLATE):
    thinking, text = _words("thought", THINKING_TOKENS), _words("word", TEXT_TOKENS)
    script = [["<think>"], *thinking, ["</think>"], *text, [CALL_START], [_CALL], ["</tool_call>"], ["<|im_end|>"]]
    own_words = [*(word for choices in (*thinking, *text) for word in choices), _CALL]
    pieces = [*gguf_models.byte_pieces(), *CONTROL, *WORDS, *own_words]
    settings, tensors = gguf_models.weights(kind, len(pieces), layers=2)
    embeddings, output = tensors["token_embd.weight"], tensors["output.weight"]
    # Random attention averages a long prompt away. So it is sharpened, and the layers that see less are damped.
    for name, tensor in tensors.items():
        if name.endswith("attn_q_norm.weight" if kind == "hybrid" else "attn_q.weight"):
            tensor *= 8
        elif name.endswith(("ffn_down.weight", "ssm_out.weight")):
            tensor *= 0.1
    # Each place has a direction of its own, so large that the layers can change the next word only where there is a
    # choice. The directions that are left over make that choice.
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0]
    spare = directions[len(script) :]
    for place, choices in enumerate(script[1:]):
        for word in script[place]:
            embeddings[pieces.index(word)] = 40 * directions[place]
        for word in choices:
            row = output[pieces.index(word)]
            row[:] = 2 * directions[place] + spare.T @ (spare @ row)
    kinds = [1] * 256 + [3] * len(CONTROL) + [1] + [4] * (len(WORDS) - 1 + len(own_words))
    words = gguf_models.vocabulary(pieces, kinds, ["# #"], "gpt-2", pieces.index("<|im_end|>"), template)
    return gguf_models.write(path, gguf_models.ARCHITECTURES[kind], settings, tensors, words)
