"""`strata-tiers serve` in front of a real llama-server with SmolLM2. Needs llama-server on PATH."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import psutil

from strata_tiers.engines.llama import slot_file
from strata_tiers.engines.servers import mapping
from strata_tiers.engines.servers.tokens import Tokens
from tests.support import gguf_models, servers

from .common import Bench, drop_page_cache, timed
from .first_token import MODEL, document

TURNS, TURN_TOKENS, SYSTEM_TOKENS, GIGABYTE_TOKENS = 40, 115, 2000, 44_000
Messages = list[dict[str, str]]


def convert_smollm2(path: Path) -> Path:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config, tokenizer, chat = (
        json.loads(Path(hf_hub_download(MODEL, f"{name}.json")).read_text("utf-8"))
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    names, tensors = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), {}
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        array = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves.
            array = array.reshape(-1, 2, head // 2, array.shape[1]).transpose(0, 2, 1, 3).reshape(array.shape)
        tensors[names.get_name(name, [".weight"])] = array.astype("float16" if array.ndim == 2 else "float32")
    sources = {"embedding_length": "hidden_size", "block_count": "num_hidden_layers"}
    sources |= {"feed_forward_length": "intermediate_size", "attention.layer_norm_rms_epsilon": "rms_norm_eps"}
    sources |= {"attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads"}
    settings = {key: config[source] for key, source in sources.items()}
    settings |= {"context_length": 65536, "rope.freq_base": float(config["rope_theta"])}
    ids, special = tokenizer["model"]["vocab"], {each["content"] for each in tokenizer["added_tokens"]}
    pieces = sorted(ids, key=ids.get)
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    kinds = [3 if piece in special else 1 for piece in pieces]
    words = gguf_models.vocabulary(pieces, kinds, merges, "smollm", config["eos_token_id"], chat["chat_template"])
    return gguf_models.write(path, "llama", settings, tensors, words)


@contextmanager
def running(server: servers.Server) -> Iterator[Any]:
    try:
        yield server.start()
    finally:
        server.stop()


def ask(server: servers.Server, messages: Messages, most_tokens: int = 12) -> tuple[float, Messages]:
    """The seconds to the first token, and the conversation with its reply."""
    started, first, reply = time.perf_counter(), 0.0, ""
    body = {"messages": messages, "stream": True, "temperature": 0, "max_tokens": most_tokens}
    for line in server.request("/v1/chat/completions", body):
        if line.startswith(b"data: {") and (word := json.loads(line[6:])["choices"][0]["delta"].get("content")):
            first, reply = first or time.perf_counter(), reply + word
    return first - started, [*messages, {"role": "assistant", "content": reply}]


def with_question(messages: Messages, text: str = "") -> Messages:
    return [*messages, {"role": "user", "content": f"{text}\nWhich ship came on day {100 + len(messages)}?"}]


class Rig:
    def __init__(self, scratch: Path, flags: Sequence[str]) -> None:
        self._flags = flags
        self.scratch, self.model = scratch, convert_smollm2(scratch / "smollm2.gguf")
        self.in_ram = Path(tempfile.mkdtemp(dir="/dev/shm"))

    def flags(self, context: int = 10240) -> Sequence[object]:
        threads = psutil.cpu_count()
        return ["-m", self.model, "-c", context, "-np", 1, "-cram", 0, "-t", threads, "-tb", threads, *self._flags]

    def engine(self, context: int = 10240) -> servers.Server:
        return servers.engine([*self.flags(context), "--slot-save-path", f"{self.in_ram}/"], self.scratch)

    def proxy(self, *options: object, attach: servers.Server | None = None) -> servers.Proxy:
        own = ["--", servers.LLAMA_SERVER, *servers.ENGINE_FLAGS, *self.flags()]
        engine = ["--upstream", attach.url, "--slot-dir", self.in_ram] if attach else own
        return servers.Proxy(["--cache-dir", self.scratch / "kv", "--disk", "4GiB", *options, *engine], self.scratch)


def wear(bench: Bench, rig: Rig) -> Messages:
    """Leaves the conversation in the cache, and in the engine's own file."""
    lines = document(SYSTEM_TOKENS + TURNS * TURN_TOKENS).splitlines()
    system, rest = np.split(lines, [len(lines) * SYSTEM_TOKENS // (SYSTEM_TOKENS + TURNS * TURN_TOKENS)])
    messages, whole_files = [{"role": "system", "content": "\n".join(system)}], 0
    with running(rig.engine()) as engine, running(rig.proxy("--idle", 0, attach=engine)) as proxy:
        written = psutil.Process(proxy.process.pid).io_counters
        before = written().write_bytes
        for turn in np.array_split(rest, TURNS):
            messages = ask(proxy, with_question(messages, "\n".join(turn)))[1]
            proxy.saved()
            whole_files += (saved := engine.call("/slots/0?action=save", {"filename": "ready"}))["n_written"]
        ours = written().write_bytes - before
    detail = f"{whole_files / 1e6:.0f} against {ours / 1e6:.0f} MB, to {saved['n_saved']} tokens"
    bench.report("bytes over 40 turns: a whole file a turn / ours", whole_files / ours, ">= 15", detail)
    return messages


def restore_ready_file(engine: servers.Server) -> float:
    return timed(lambda: engine.call("/slots/0?action=restore", {"filename": "ready"}))


def after_a_restart(bench: Bench, rig: Rig, messages: Messages) -> None:
    def ours() -> float:
        shutil.rmtree(kept := rig.scratch / "kept", ignore_errors=True)
        shutil.copytree(rig.scratch / "kv", kept)
        os.sync()
        drop_page_cache(kept)
        with running(rig.proxy("--cache-dir", kept)) as proxy:
            seconds = ask(proxy, with_question(messages))[0]
            assert "from disk" in proxy.lines(1)[0] or "from RAM" in proxy.lines(1)[0]
            return seconds

    def own() -> float:
        with running(rig.engine()) as engine:
            return restore_ready_file(engine) + ask(engine, with_question(messages))[0]

    seconds = bench.side_by_side({"ours": ours, "own": own})
    with running(rig.engine()) as engine:
        cold = ask(engine, with_question(messages))[0]
    detail = f"{np.median(seconds['ours']):.2f} against {np.median(seconds['own']):.2f} s"
    bench.report(
        "first token after a restart / the engine's own restore", seconds["ours"] / seconds["own"], "<= 1.3", detail
    )
    bench.report("a cold read / first token after a restart", cold / seconds["ours"], ">= 30", f"{cold:.1f} s cold")


def in_the_slot(bench: Bench, rig: Rig, messages: Messages) -> None:
    """The same prompts go to two engines, so each reads the same few tokens."""
    with running(rig.engine()) as engine, running(rig.proxy("--idle", 3600)) as proxy:
        restore_ready_file(engine)
        question = with_question(messages)
        trials = {"ours": lambda: ask(proxy, question, 1)[0], "own": lambda: ask(engine, question, 1)[0]}
        rounds = [bench.side_by_side(trials) for _ in range(5)]  # A few milliseconds take many to see.
    ours, own = (np.array([np.median(each[name]) for each in rounds]) for name in trials)
    added, detail = ours - own, f"of {np.median(own) * 1e3:.0f} ms"
    bench.report("added to the first token when the slot has it (ms)", added * 1e3, "<= 15", detail)


def memory(bench: Bench, rig: Rig) -> None:
    """A CPU would read for many minutes, so the engine is given random rows."""
    like, ids = slot_file.parse(mapping.mapped(rig.in_ram / "ready")), np.arange(GIGABYTE_TOKENS) % 40_000 + 100
    data = mapping.create(rig.in_ram / "large", list(like.blank(Tokens.of(ids), [len(ids)])))
    (section,) = slot_file.parse(data).sections
    section.positions[:] = np.arange(len(ids))
    for tensor in section.tensors:
        tensor.rows.view("float16")[:] = np.random.default_rng(0).normal(0, 0.1, tensor.rows.view("float16").shape)
    peak, ram, is_done = 0, 256 << 20, False

    def watch(process: psutil.Process) -> None:
        nonlocal peak
        while not is_done:
            everyone = [each.memory_info() for each in (process, *process.children())]
            peak = max(peak, sum(each.rss - each.shared for each in everyone))
            time.sleep(0.01)

    def complete(prompt: np.ndarray) -> int:
        return proxy.call("/completion", {"prompt": prompt.tolist(), "n_predict": 1})["timings"]["cache_n"]

    with running(rig.engine(45056)) as engine, running(rig.proxy("--idle", 0, "--ram", ram, attach=engine)) as proxy:
        (watcher := threading.Thread(target=watch, args=[psutil.Process(proxy.process.pid)])).start()
        try:
            complete(ids[:4])
            proxy.saved()
            engine.call("/slots/0?action=restore", {"filename": "large"})
            for prompt in (np.append(ids, 7), ids[::-1][:4], np.append(ids, [7, 8])):
                reused = complete(prompt)
                proxy.saved()
        finally:
            is_done = True
            watcher.join()
    assert reused >= len(ids)
    bench.report(
        "memory beyond the RAM tier and the scratch file (MB)",
        (peak - ram) / 1e6,
        "<= 150",
        f"{len(data) / 1e9:.2f} GB of KV",
    )


def serve(bench: Bench, scratch: Path) -> None:
    if not servers.LLAMA_SERVER:
        raise SystemExit("This needs llama-server on PATH.")
    rig = Rig(scratch, ["-fa", bench.options.flash_attention])
    try:
        messages = wear(bench, rig)
        after_a_restart(bench, rig, messages)
        in_the_slot(bench, rig, messages)
        memory(bench, rig)
    finally:
        shutil.rmtree(rig.in_ram)


if __name__ == "__main__":
    Bench(__doc__, lambda parser: parser.add_argument("--flash-attention", default="auto")).run(serve)
