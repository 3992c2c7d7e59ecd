"""The real SGLang server, on a CPU, with tiny random models. Its own hit in memory is the oracle for ours."""

import importlib.util
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from strata_tiers.tiers.directory import bytes_used, slab_files
from strata_tiers.tiers.slabs import split
from strata_tiers.upkeep.directory import DirectorySnapshot

from ...support.disks import flip
from ...support.engine import tokens
from ...support.servers import Server
from ...support.waiting import eventually

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang: make test-sglang"),
    pytest.mark.timeout(1200),
]
PAGE = 16
PAGES = 37
FLAGS = [
    "--host", "127.0.0.1", "--device", "cpu", "--attention-backend", "torch_native", "--grammar-backend", "none",
    "--skip-tokenizer-init", "--skip-server-warmup", "--disable-overlap-schedule", "--max-total-tokens", 4096,
    "--max-running-requests", 4,
    "--mem-fraction-static", 0.5, "--page-size", PAGE, "--served-model-name", "tiny", "--enable-hierarchical-cache",
    "--hicache-io-backend", "direct", "--hicache-mem-layout", "page_first_direct", "--hicache-ratio", 2,
    "--hicache-storage-prefetch-policy", "wait_complete", "--hicache-storage-backend", "dynamic",
    "--admin-api-key", "test",
]  # fmt: skip


def prompt(seed=0):
    return [token % 512 for token in tokens(PAGES * PAGE + 9, seed)]


def save_model(folder, seed, has_window=False):
    import torch
    import transformers

    torch.manual_seed(seed)
    shape = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": None}
    window = {"head_dim": 32, "sliding_window": 64, "hidden_act": "gelu_pytorch_tanh"}
    config = transformers.Gemma2Config(**shape, **window) if has_window else transformers.LlamaConfig(**shape)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if has_window:  # Gemma's output has the same weights, and large ones make it repeat its last token whatever the KV.
        model.get_input_embeddings().weight.data /= 20
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


class Sglang(Server):
    def __init__(self, model, folder, flags, settings):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        ours = {"backend_name": "strata", "module_path": "strata_tiers.engines.sglang", "class_name": "StrataStorage"}
        ours |= {"hicache_storage_pass_prefix_keys": True, "disk": "64MiB", **settings}
        command = [sys.executable, Path(__file__).with_name("on_cpu.py"), "--model-path", model, "--port", port, *FLAGS]
        super().__init__(
            [*command, "--hicache-storage-backend-extra-config", json.dumps(ours), *flags], port, folder, "test"
        )
        self.popen_options = {"start_new_session": True}
        self.environment |= {
            # Without these three it looks for its outside address, and torch listens on every interface.
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self.folder}/ranks",
            "HF_HUB_OFFLINE": "1",
            "TORCHDYNAMO_DISABLE": "1",
            "XDG_CACHE_HOME": str(Path(sys.prefix, "cache")),  # For the hash function that it compiles.
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }

    def is_ready(self):
        with suppress(OSError):
            return self.request("/model_info").status == 200

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def generate(self, ids, **more):
        """Returns how many tokens it did not compute, and the logprobs of its answer."""
        sampling = {"temperature": 0, "max_new_tokens": 6}
        body = {"input_ids": ids, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 5, **more}
        about = self.call("/generate", body)["meta_info"]
        return about["cached_tokens"], about["output_top_logprobs"]

    def flush(self):
        """It refuses while it is still storing pages."""
        eventually(lambda: self.request("/flush_cache").status == 200)
        return self


@pytest.fixture
def sglang(tmp_path, directory):
    started = []

    def sglang(model, *flags, **settings):
        started.append(Sglang(model, tmp_path, flags, {"directory": str(directory)} | settings))
        return started[-1].start(patience_s=600)

    yield sglang
    for server in started:
        server.kill()
        print(server.output("err")[-5000:])


def pages_in(directory):
    return [entry for entry in DirectorySnapshot(directory).tree.entries.values() if entry.size]


def damage(directory, page):
    slab, index = split(page.record.slots[0])
    flip(slab_files(directory)[slab], index * page.block_bytes + 101)


def first_and_second_answer(server, directory, pages):
    assert server.generate(prompt())[0] == 0
    in_memory = server.generate(prompt())
    assert in_memory[0] == PAGES * PAGE
    eventually(lambda: len(pages_in(directory)) >= pages)
    return in_memory


@pytest.mark.parametrize("layout", ["page_first_direct", "layer_first"])
def test_a_kill_a_flipped_bit_and_a_salt(sglang, run, tmp_path, directory, layout):
    model = save_model(tmp_path / "model", 0)
    server = sglang(model, "--hicache-mem-layout", layout)
    in_memory = first_and_second_answer(server, directory, PAGES)
    server.generate([*prompt()[: 20 * PAGE], 1], cache_salt="other")
    after_20_pages = server.generate(prompt(), cache_salt="other")
    assert after_20_pages[0] == 20 * PAGE
    eventually(lambda: len(pages_in(directory)) >= 2 * PAGES)
    server.kill()
    assert [row["tokens"] for row in run("ls", directory)["conversations"]] == [PAGES * PAGE] * 2

    for page in pages_in(directory):
        if page.position == 21 * PAGE and page.used_at == max(each.used_at for each in pages_in(directory)):
            damage(directory, page)
    server = sglang(model, "--hicache-mem-layout", layout)
    assert server.generate(prompt()) == in_memory
    assert server.generate(prompt(), cache_salt="other") == after_20_pages
    assert server.generate(prompt(), cache_salt="a third")[0] == 0
    eventually(lambda: run("stats", directory)["reused_tokens"] == (PAGES + 20) * PAGE)
    assert server.flush().generate(prompt(), cache_salt="other")[0] == PAGES * PAGE  # It was stored again.


def test_other_weights_and_another_layout_miss_and_the_quota_holds(sglang, tmp_path, directory):
    model = save_model(tmp_path / "model", 0)
    server = sglang(model)
    first_and_second_answer(server, directory, PAGES)
    other = save_model(tmp_path / "other", 1)
    assert server.call("/update_weights_from_disk", {"model_path": str(other)})["success"]
    assert server.generate(prompt())[0] == 0 and "the weights are being updated" in server.output("err")
    server.kill()

    server = sglang(model, "--hicache-mem-layout", "layer_first")
    assert server.generate(prompt())[0] == 0
    server.kill()

    quota = 2 << 20
    server = sglang(save_model(model, 1), disk=quota)
    for seed in range(8):
        assert server.generate(prompt(seed))[0] == 0
    in_memory = server.generate(prompt(7))
    assert server.flush().generate(prompt(7)) == in_memory and server.generate(prompt(0))[0] == 0
    assert bytes_used(directory) <= quota


def test_a_sliding_window_through_a_kill_and_a_flipped_bit(sglang, tmp_path, directory):
    model = save_model(tmp_path / "model", 0, has_window=True)
    with pytest.raises(AssertionError, match="from the wrong slots"):
        sglang(model)
    server = sglang(model, identity_text="corrected")
    cold = server.generate(prompt(), cache_salt="cold")
    in_memory = first_and_second_answer(server, directory, 2 * (PAGES + 4))
    server.kill()
    server = sglang(model, identity_text="corrected")
    assert server.generate(prompt()) == in_memory
    for page in pages_in(directory):
        *_, root = page.lineage()
        if root.token_ids.endswith(b"[swa]") and not page.children:
            damage(directory, page)
    assert server.generate(prompt(), cache_salt="cold") == cold
