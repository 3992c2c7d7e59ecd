"""Runs a tiny random model of each architecture behind `serve`, across a kill of the engine, against the bare engine.

llama.cpp's own `test-llama-archs` writes the models. `make architectures` builds that, and then runs:

    python -m tests.serve.architectures LLAMA_SERVER [PATTERN]
"""

import argparse
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from ..support import servers
from ..support.servers import EXACT_FLAGS, TOP_LOGPROBS, likeliest_tokens, logprob_gap

# These weights make some models all but deaf to their context. So a difference from the bare engine is judged against
# the one that another conversation makes.
_SHARE_OF_OTHER_GAP = 0.05
_LEAST_TOLERANCE = 1e-5
_MOST_REREAD_TOKENS = 24
# Llama 4's window starts afresh every 8,192 tokens, so its conversation goes past that.
_LONG_PROMPTS = {"llama4": 8300}


class Fault(Exception):
    pass


def tokens(count, seed):
    rng = random.Random(seed)
    return [rng.randrange(5, 120) for _ in range(count)]


def complete(server, prompt, **more):
    body = {"prompt": prompt, "n_predict": 4, "temperature": 0, "n_probs": TOP_LOGPROBS, "return_tokens": True}
    return server.call("/completion", body | {"ignore_eos": True} | more)


def gap(one, other):
    return logprob_gap(*(likeliest_tokens(each["completion_probabilities"]) for each in (one, other)))


def check(model, engine, proxy):
    """Returns how the model is kept."""
    architecture = model.stem.rpartition("-")[0]
    length = _LONG_PROMPTS.get(architecture, 150)
    arguments = [model, "-c", 2 * (length + 100)]
    if architecture in _LONG_PROMPTS:
        arguments += ["--override-kv", f"{architecture}.context_length=int:{length + 100}"]
    engine.command[engine.command.index("-m") + 1 :] = map(str, arguments)
    engine.start()
    long, short, log_start = tokens(length, 1), tokens(20, 2), len(proxy.output())
    if engine.request("/completion", {"prompt": short, "n_predict": 1}).status != 200:
        return "not a model that llama-server can generate with"
    replies = [complete(proxy, prompt)["tokens"] for prompt in (long, short)]
    # Each is the earlier prompt with its reply, or without its end, and what is new.
    turns = [(long + replies[0], tokens(20, 3)), (long[:-6], tokens(20, 4)), (short + replies[1], tokens(4, 5))]
    answers = []
    for known, new in turns:
        proxy.saved()
        engine.kill()
        engine.start()
        complete(proxy, tokens(2, 6))  # `serve` identifies the engine, which reads a prompt of its own.
        before = engine.tokens_read()
        answers.append(complete(proxy, known + new))
        read = engine.tokens_read() - before
        if read > len(new) + min(_MOST_REREAD_TOKENS, len(known) // 4):
            raise Fault(f"{read} of {len(known + new)} tokens were read again: {proxy.output().splitlines()[-1]}")
    proxy.saved()
    for (known, new), answer in zip(turns, answers, strict=True):
        expected = complete(engine, known + new, cache_prompt=False)
        other = complete(engine, tokens(len(known), 7)[:150] + new, cache_prompt=False)
        ours, tolerance = gap(answer, expected), max(_LEAST_TOLERANCE, _SHARE_OF_OTHER_GAP * gap(other, expected))
        if ours > tolerance:
            complete(engine, known, cache_prompt=False, n_predict=0)
            if gap(complete(engine, known + new), expected) > tolerance:
                return "not compared, because the bare engine's answer depends on how the prompt was cut into batches"
            raise Fault(f"logprobs are off by {ours:.2g}, where {tolerance:.2g} is allowed")
    if "whole files" in proxy.output()[log_start:]:
        raise Fault("it is kept as whole files")
    return "rows" if gap(other, expected) > 20 * _LEAST_TOLERANCE else "rows, but its logprobs hardly depend on them"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path, help="a llama-server that has test-llama-archs beside it")
    parser.add_argument("pattern", nargs="?", default=".*", help="only the architectures that match it")
    options = parser.parse_args()
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        writer = [
            options.program.with_name("test-llama-archs"),
            "-a",
            options.pattern,
            "-s",
            "1",
            "-d",
            "0.2",
            "-o",
            name,
        ]
        subprocess.run(writer, check=True, capture_output=True)
        flags = [*EXACT_FLAGS, "--metrics", "-cram", 0, "-np", 2, "-m", "none"]
        engine = servers.engine(flags, folder, options.program)
        attach = ["--upstream", engine.url, "--slot-dir", engine.slots, "--idle", 0]
        (folder / "config.json").write_text('{"block": "64KiB"}')
        proxy = servers.Proxy(["--cache-dir", folder / "kv", "--config", folder / "config.json", *attach], folder)
        proxy.is_ready = lambda: "listening" in proxy.output()
        proxy.start()
        try:
            for model in sorted(folder.glob("*.gguf")):
                try:
                    outcome = check(model, engine, proxy)
                except (Fault, AssertionError, OSError) as error:
                    outcome = "FAILED"
                    print(f"{model.stem}: {error}"[:600], file=sys.stderr)
                finally:
                    engine.kill()
                outcomes[outcome] += 1
                print(f"{model.stem:28} {outcome}", flush=True)
        finally:
            proxy.stop()
    print(*(f"{count}: {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    sys.exit(1 if outcomes["FAILED"] or not outcomes else 0)


if __name__ == "__main__":
    main()
