"""Models for the adapter's tests: two small real ones, and tiny hybrids with random weights."""

import numpy as np
import torch
import transformers
from PIL import Image

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKEN = 250

torch.ones(1).cos()  # MKL's first call races between threads, and could change a reference's last bits.

_COMMON = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
}
_LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
_TEXT = {
    "llama": {"intermediate_size": 64},
    "qwen3_5_text": _LINEAR | {"intermediate_size": 64},
    "qwen4_exp_text": _LINEAR
    | {
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "hc_lowrank": 8,
        "ple_layer_ids": [1],
        "ngram_vocab_size_base": 512,
        "split_ngram_parts": 2,
        "heads_per_ngram": 2,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "gemma3_text": {
        "intermediate_size": 64,
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
}
TINY = tuple(_TEXT)


def tiny(kind, dtype=torch.bfloat16, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | _TEXT[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def tiny_with_vision():
    """Its images shift the positions of all later tokens."""
    torch.manual_seed(0)
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
        "patch_size": 2,
    }
    config = transformers.AutoConfig.for_model(
        "qwen3_5", text_config=_COMMON | _TEXT["qwen3_5_text"], vision_config=vision, image_token_id=IMAGE_TOKEN
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def ids(count, seed=0):
    return torch.randint(3, 240, (1, count), generator=torch.Generator().manual_seed(seed))


def picture(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((128, 128))


def generate(model, count=6, **inputs):
    return model.generate(
        **inputs,
        max_new_tokens=count,
        min_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )


def same_logits(one, other):
    return torch.equal(torch.stack(one), torch.stack(other))


def logit_gap(one, other):
    """The largest difference, as a share of the largest logit. Banned tokens, at minus infinity, do not count."""
    one, other = (torch.stack(each).nan_to_num(neginf=0) for each in (one, other))
    return float((one - other).abs().max() / other.abs().max())
