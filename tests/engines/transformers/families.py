"""`make families`: tries every causal model of transformers at a tiny size, and prints the table for the docs.

A model that the probe accepts must then give the logits of a plain `generate`, through a restart. Otherwise this fails.
"""

import multiprocessing
import re
import signal
import sys
import tempfile
import warnings
from collections import defaultdict

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from strata_tiers import Config, UsageError
from strata_tiers.engines.transformers import CachedModel

from ...support import models
from ...support.models import generate, ids, logit_gap

MOST_PARAMETERS = 80_000_000
MOST_SECONDS = 120
CACHED = "cached"
UNSHRUNK = "not tried: it does not run at this size"
WRONG = "WRONG"
# Each size under the names that the families have for it.
SIZES = {
    512: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim attention_hidden_size lru_width "
    "intermediate_size ffn_dim ffn_hidden_size n_inner decoder_ffn_dim dff d_ff intermediate_size_mlp mamba_d_ssm "
    # With few heads, an indexer's scores tie at zero, and transformers itself breaks ties by the length.
    "index_n_heads indexer_n_heads",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "kv_lora_rank q_lora_rank",
    24: "sliding_window attention_chunk_size window_size attention_window_size",
    16: "head_dim kv_channels v_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state state_size "
    "ssm_state_size mamba_chunk_size chunk_size index_head_dim index_topk hidden_size_per_layer_input global_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads "
    "decoder_attention_heads attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok moe_topk moe_k attn_layer_period expert_layer_period",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace attn_layer_offset eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()} | {
    "bos_token_id": 2,
    "is_decoder": True,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
OWN_SIZES = {
    "blenderbot": {"encoder_layers": 4},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4},
    "kimi_linear": HYBRID,
    "bailing_hybrid": HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 16},
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 16, "attn_layer_indices": [1, 3]},
    "granitemoehybrid": HYBRID | {"mamba_n_heads": 8, "mamba_d_head": 16},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 16},
}


def shrunk_settings(config):
    own = {name: size for name, size in SMALL.items() if name in vars(config) or name == "vocab_size"}
    if hasattr(config, "qk_rope_head_dim"):
        own.pop("head_dim", None)
    for name in config.sub_configs:
        inner = getattr(config, name, None)
        if isinstance(inner, transformers.PreTrainedConfig):
            own[name] = shrunk_settings(inner)
            if inner.model_type:
                own[name]["model_type"] = inner.model_type
    return own | OWN_SIZES.get(config.model_type, {})


def shrunk(kind):
    """A model of this family, with random weights and tiny sizes."""
    if kind in models.TINY:
        changes = {"indexer_n_heads": 64} if "exp" in kind else {}
        return models.tiny(kind, torch.float32, **changes)
    default = transformers.AutoConfig.for_model(kind)
    settings = shrunk_settings(default)
    if "initializer_range" in vars(default):
        settings["initializer_range"] = 0.1
    config = transformers.AutoConfig.for_model(kind, **settings)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("still too large")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def conversation(model, directory):
    """A first turn, its continuation, and a branch, each in a new cache on the same directory."""
    prompt = ids(40)
    reused = []
    for turn in range(3):
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
        with CachedModel(model, Config(directory, block="16KiB", ram="32MiB", warm=False)) as cached:
            this = cached.restore(inputs)
            output = generate(model, **this.inputs)
            this.park(output)
        reused.append(this.restored.tokens)
        gap = logit_gap(output.logits, generate(model, **inputs).logits)
        if gap > 2e-3:
            return f"{WRONG}: the logits of turn {turn} are off by {gap:.2g}"
        history = output.sequences if turn == 0 else output.sequences[:, :39]
        prompt = torch.cat([history, ids(9, turn + 1)], 1)
    # The continuation reuses the prompt and five of the reply's six tokens. The last never went through the model.
    return CACHED if reused == [0, 45, 39] else f"{WRONG}: reused {reused}"


def verdict(kind):
    """Tries one family. Returns its name, its row of the table, and the details for the log."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(MOST_SECONDS)
    try:
        model = shrunk(kind)
        generate(model, input_ids=ids(40))
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - whatever a model does when its sizes are wrong.
        return kind, UNSHRUNK, repr(error)
    try:
        with tempfile.TemporaryDirectory() as directory:
            return kind, conversation(model, directory), ""
    except UsageError as error:
        return kind, f"refused: {reason(str(error))}", str(error)
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - it fails the run, after the other families.
        return kind, f"{WRONG}: it raises {error!r}", ""


def reason(message):
    """The table's words for a refusal with this message."""
    for pattern, text in [
        ("depend on the tokens that follow", "its KV depends on what follows"),
        ("in two pieces|fails to continue", "it cannot continue a prefix by several tokens"),
        ("cache class|keeps its state", "its cache is not understood"),
    ]:
        if re.search(pattern, message):
            return text
    return message


def main():
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    table = defaultdict(list)
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for kind, result, detail in pool.imap(verdict, sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
            print(f"{kind}: {result} {detail:.200}", file=sys.stderr, flush=True)
            table[result].append(kind)
    print("| result | families |\n|---|---|")
    for result, kinds in sorted(table.items()):
        print(f"| {result} ({len(kinds)}) | {', '.join(kinds)} |")
    sys.exit(any(result.startswith(WRONG) for result in table))


if __name__ == "__main__":
    main()
