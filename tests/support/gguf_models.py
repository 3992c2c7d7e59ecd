"""Tiny GGUF models with random weights. A token is a byte, and they say only a to z, so a reply tokenizes to itself."""

import gguf
import numpy as np

WIDTH, HEAD, HIDDEN, LAYERS, WINDOW = 128, 64, 192, 4, 96
LETTERS = range(ord("a"), ord("z") + 1)
CONTROL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
WORDS = ["##", "<think>", "</think>", "<tool_call>", "</tool_call>"]
ARCHITECTURES = {"dense": "llama", "window": "gemma3", "hybrid": "qwen35", "qwen4exp": "qwen4exp", "recurrent": "mamba"}
# With a smaller head, ik_llama.cpp computes a recurrent state that depends on how a prompt is cut into batches.
IK_STATE_HEAD = 64

# As Qwen's does, it shows the model's thinking only since the user last spoke.
TEMPLATE = r"""
{%- set latest = namespace(user=0) -%}
{%- for message in messages -%}{%- if message.role == "user" -%}{%- set latest.user = loop.index0 -%}{%- endif -%}{%- endfor -%}
{%- if tools -%}{{ "<|im_start|>system\nTools: " + tools | tojson + "<|im_end|>\n" }}{%- endif -%}
{%- for message in messages -%}
  {{- "<|im_start|>" + message.role + "\n" -}}
  {%- if message.role == "assistant" and loop.index0 > latest.user -%}
    {{- "<think>" + (message.reasoning_content or "") + "</think>" -}}
  {%- endif -%}
  {{- message.content or "" -}}
  {%- for call in message.tool_calls or [] -%}
    {{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' + call.function.arguments | tojson + "}</tool_call>" -}}
  {%- endfor -%}
  {{- "<|im_end|>\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\n<think></think>" }}{%- endif -%}
"""  # noqa: E501
TEMPLATE_THAT_KEEPS_THINKING = TEMPLATE.replace("loop.index0 > latest.user", "true")


def write(path, architecture, settings, tensors, whole_names=None):
    """`settings` are under the architecture's name, and `whole_names` are not."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (
        {f"{architecture}.{key}": value for key, value in settings.items()} | (whole_names or {})
    ).items():
        if isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        else:
            kinds = {int: "uint32", float: "float32", bool: "bool", str: "string", list: "array"}
            getattr(writer, f"add_{kinds[type(value)]}")(key, value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    for step in ("write_header_to_file", "write_kv_data_to_file", "write_tensors_to_file", "close"):
        getattr(writer, step)()
    return path


def vocabulary(pieces, kinds, merges, splitter, end, template):
    fields = {"model": "gpt2", "pre": splitter, "tokens": pieces, "token_type": kinds, "merges": merges}
    fields |= {"bos_token_id": end, "eos_token_id": end, "add_bos_token": False}
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {"tokenizer.chat_template": template}


def byte_pieces():
    """GPT-2 writes a byte that is not visible as a character from 256 on."""
    hidden = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(hidden)) for byte in range(256)]


def _filled(shapes, seed):
    """A vector is a norm's ones. Anything else is random."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        tensor = np.ones(shape) if isinstance(shape, int) else rng.normal(0, shape[-1] ** -0.5, shape)
        tensors[name if name.endswith(("bias", "_a", "_b", "_d")) else f"{name}.weight"] = tensor.astype("float32")
    return tensors


def _mixer(kind, layer, state_head):
    if kind == "recurrent":
        inner = 2 * WIDTH
        shapes = {"in": (2 * inner, WIDTH), "conv1d": (inner, 4), "conv1d.bias": (inner,), "x": (4 + 2 * 32, inner)}
        shapes |= {"dt": (inner, 4), "dt.bias": (inner,), "a": (inner, 32), "d": inner, "out": (WIDTH, inner)}
        return {f"ssm_{name}": shape for name, shape in shapes.items()}
    is_hybrid = kind in ("hybrid", "qwen4exp")
    if is_hybrid and layer % 2 == 0:
        inner = 4 * state_head
        shapes = {"conv1d": (2 * inner, 4), "beta": (4, WIDTH), "alpha": (4, WIDTH), "norm": state_head}
        shapes |= {"out": (WIDTH, inner), "dt.bias": (4,), "a": 4}
        return {f"ssm_{name}": shape for name, shape in shapes.items()} | {
            "attn_qkv": (2 * inner, WIDTH),
            "attn_gate": (inner, WIDTH),
        }
    shapes = {"attn_q": (WIDTH * (1 + is_hybrid), WIDTH), "attn_k": (HEAD, WIDTH), "attn_v": (HEAD, WIDTH)}
    shapes |= {"attn_output": (WIDTH, WIDTH)} | ({} if kind == "dense" else {"attn_q_norm": HEAD, "attn_k_norm": HEAD})
    if kind == "qwen4exp":
        shapes |= {"indexer.q_proj": (2 * HEAD, WIDTH), "indexer.k_proj": (HEAD, WIDTH)}
        shapes |= {"indexer.q_norm": HEAD, "indexer.k_norm": HEAD}
    return shapes


def _hyper_connection(name, inject=True):
    shapes = {"norm": 2 * WIDTH, "down": (32, 2 * WIDTH), "up": (2 * WIDTH, 32)} | {"inject": (2, 2 * WIDTH)}
    return {f"{name}_{part}": shape for part, shape in shapes.items() if inject or part != "inject"}


def _layer(kind, layer, state_head=32):
    feed_forward = {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    shapes = _mixer(kind, layer, state_head)
    if kind != "qwen4exp":
        norms = {"dense": ["ffn_norm"], "hybrid": ["post_attention_norm"], "recurrent": []}
        names = ["attn_norm", *norms.get(kind, ["ffn_norm", "post_attention_norm", "post_ffw_norm"])]
        return shapes | dict.fromkeys(names, WIDTH) | ({} if kind == "recurrent" else feed_forward)
    shapes |= _hyper_connection("hc_attn") | _hyper_connection("hc_ffn")
    shapes |= {"ffn_gate_inp": (2, WIDTH), "ffn_gate_inp_shexp": (WIDTH,)}
    for name, shape in feed_forward.items():
        shapes |= {f"{name}_exps": (2, *shape), f"{name}_shexp": shape}
    if layer == 0:
        shapes |= {"ple_key": (2 * WIDTH, WIDTH), "ple_value": (WIDTH, WIDTH), "ple_conv1d": (2 * WIDTH, 4)}
        shapes |= {f"ple_norm_{name}": 2 * WIDTH for name in ("key", "query", "conv")}
    return shapes


def _mtp_head():
    own = {"eh_proj": (WIDTH, 2 * WIDTH), "enorm": WIDTH, "hnorm": 2 * WIDTH} | _hyper_connection(
        "hc_head", inject=False
    )
    return _layer("qwen4exp", 1) | {f"nextn.{name}": shape for name, shape in own.items()}


def _settings(kind, layers, state_head):
    settings = {"context_length": 65536, "embedding_length": WIDTH, "block_count": layers, "rope.freq_base": 1e4}
    settings |= {"attention.layer_norm_rms_epsilon": 1e-5, "ssm.conv_kernel": 4, "ssm.state_size": 32}
    settings |= {"ssm.time_step_rank": 4, "feed_forward_length": HIDDEN, "ssm.inner_size": 2 * WIDTH}
    if kind == "recurrent":
        return settings | {"attention.head_count": 0}
    settings |= {"attention.head_count": 2, "attention.head_count_kv": 1, "rope.dimension_count": HEAD}
    settings |= {"attention.key_length": HEAD, "attention.value_length": HEAD}
    if kind == "window":
        settings |= {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}
    if kind in ("hybrid", "qwen4exp"):
        settings |= {"rope.dimension_sections": [12, 10, 10, 0], "full_attention_interval": 2}
        settings |= {"ssm.inner_size": 4 * state_head, "ssm.state_size": state_head, "ssm.group_count": 2}
    if kind == "qwen4exp":
        settings |= {"expert_count": 2, "expert_used_count": 2, "expert_feed_forward_length": HIDDEN}
        settings |= {"hyper_connection.count": 2, "hyper_connection.low_rank": 32, "attention.indexer.top_k": 256}
        settings |= {"attention.indexer.head_count": 2, "attention.indexer.key_length": HEAD}
        settings |= {
            "attention.compress_ratios": [0, 4] * (layers // 2),
            "embedding_length_per_layer_input": WIDTH // 2,
        }
        settings |= {"ple.layers": [0], "ple.ngram_size": 3, "ple.heads_per_ngram": 1, "ple.conv_kernel": 4}
        settings |= {"ple.eos_token_id": 257, "ple.layer_multipliers": np.array([3, 1009, 7919])}
        settings |= {"ple.head_offsets": np.array([0, 101]), "ple.head_vocab_sizes": np.array([101, 103])}
    return settings


def weights(kind, tokens, seed=0, layers=LAYERS, state_head=32):
    """The settings and the tensors of a model. The kind "mtp" is a qwen4exp with a head that drafts."""
    has_mtp, kind = kind == "mtp", kind.replace("mtp", "qwen4exp")
    shapes = {"token_embd": (tokens, WIDTH), "output": (tokens, WIDTH)}
    if kind == "qwen4exp":
        shapes |= _hyper_connection("output_hc", inject=False) | {"per_layer_token_embd": (204, WIDTH // 2)}
    else:
        shapes["output_norm"] = WIDTH
    for layer in range(layers):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in _layer(kind, layer, state_head).items()}
    settings = _settings(kind, layers, state_head)
    if has_mtp:
        shapes |= {f"blk.{layers}.{name}": shape for name, shape in _mtp_head().items()}
        settings |= {"block_count": layers + 1, "nextn_predict_layers": 1}
        settings["attention.compress_ratios"].append(4)
    tensors = _filled(shapes, seed)
    tensors["token_embd.weight"] *= 4
    for name in (name for name in tensors if name.endswith("ssm_a")):
        tensors[name][...] = -0.005  # A state then remembers hundreds of tokens.
    return settings, tensors


def language_model(path, kind, seed=0, layers=LAYERS, state_head=32, merged=(), says=LETTERS):
    """`says` are the bytes that it samples.

    `merged` are pairs of letters that are one token in a prompt. The model still says them one by one.
    """
    pieces = [*byte_pieces(), *CONTROL, *WORDS, *merged]
    settings, tensors = weights(kind, len(pieces), seed, layers, state_head)
    tensors["output.weight"] *= 4 * np.isin(np.arange(len(pieces)), says)[:, None]
    kinds = [1] * 256 + [3] * len(CONTROL) + [1] + [4] * (len(WORDS) - 1) + [1] * len(merged)
    words = vocabulary(pieces, kinds, ["# #", *map(" ".join, merged)], "gpt-2", 257, TEMPLATE)
    return write(path, ARCHITECTURES[kind.replace("mtp", "qwen4exp")], settings, tensors, words)


def adapter(path):
    shapes = {"blk.1.attn_v.weight.lora_a": (2, WIDTH), "blk.1.attn_v.weight.lora_b": (HEAD, 2)}
    return write(
        path,
        "llama",
        {},
        _filled(shapes, 0),
        {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 2.0},
    )


def projector(path, seed=0):
    """Qwen2-VL's kind."""
    width, patch = 64, 14
    linear = {f"v.blk.0.attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
    linear |= {"v.blk.0.ffn_up": (2 * width, width), "v.blk.0.ffn_down": (width, 2 * width)}
    linear |= {"mm.0": (4 * width, 4 * width), "mm.2": (WIDTH, 4 * width)}
    shapes = linear | dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), width)
    tensors = _filled(shapes | {"v.patch_embd": (width, 3, patch, patch)}, seed)
    tensors |= {f"{name}.bias": np.zeros(len(tensors[f"{name}.weight"]), "float32") for name in shapes}
    tensors["v.patch_embd.weight"] = tensors["v.patch_embd.weight.1"] = (
        tensors["v.patch_embd.weight"].astype("float16") / 8
    )
    vision = {"image_size": 8 * patch, "patch_size": patch, "embedding_length": width, "feed_forward_length": 2 * width}
    vision |= {
        "projection_dim": WIDTH,
        "block_count": 1,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
    }
    vision |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    settings = {"has_vision_encoder": True, "projector_type": "qwen2vl_merger"}
    return write(path, "clip", settings | {f"vision.{key}": value for key, value in vision.items()}, tensors)
