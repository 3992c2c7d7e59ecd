"""`chat`, and the two ways to install it."""

import json
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")

from .support import models

ROOT = Path(__file__).parent.parent
DOCUMENT = "The harbour at Bergen took in timber and salt. " * 12


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("models"), transformers.AutoTokenizer.from_pretrained(models.SMOL_LM)
    for kind in ("llama", "qwen3_5_text"):
        models.tiny(kind, vocab_size=len(tokenizer)).save_pretrained(folder / kind)
        tokenizer.save_pretrained(folder / kind)
    return folder


@pytest.fixture
def chat(run, directory, tmp_path):
    (tmp_path / "document.txt").write_text(DOCUMENT, "utf-8-sig")
    return lambda model, *more, **keywords: run(
        "chat", "--model", model, "--cache-dir", directory, "--max-new-tokens", 4, *more, **keywords
    )


def test_a_document_is_read_once(chat, tmp_path):
    first, again, other = (
        chat(models.SMOL_LM, "--file", tmp_path / "document.txt", "--prompt", text)
        for text in ("Where?", "Where?", "What?")
    )
    assert (first["reused_tokens"], again["reused_tokens"]) == (0, first["prompt_tokens"] - 1)
    assert first["text"] == again["text"] != ""
    assert first["prompt_tokens"] - 10 < other["reused_tokens"] < again["reused_tokens"]
    assert first["ttft_s"] > 0


def test_another_dtype_reads_again(chat, tiny_models):
    dtypes = ("float32", "bfloat16", "float32")
    turns = [chat(tiny_models / "llama", "--prompt", "Where?", "--dtype", dtype) for dtype in dtypes]
    assert [turn["reused_tokens"] for turn in turns] == [0, 0, turns[0]["prompt_tokens"] - 1]


def test_a_hybrid_keeps_the_state_after_the_document(chat, tmp_path, tiny_models):
    _, other = (
        chat(tiny_models / "qwen3_5_text", "--file", tmp_path / "document.txt", "--prompt", text)
        for text in ("Where?", "What?")
    )
    assert other["prompt_tokens"] - 10 < other["reused_tokens"]


def test_an_image_is_looked_at_once(chat, tmp_path):
    transformers.AutoModelForImageTextToText.from_pretrained(models.SMOL_VLM, dtype="float32").save_pretrained(
        tmp_path / "vlm"
    )
    transformers.AutoProcessor.from_pretrained(models.SMOL_VLM, do_image_splitting=False).save_pretrained(
        tmp_path / "vlm"
    )
    models.picture(0).save(tmp_path / "picture.png")
    first, again = (
        chat(tmp_path / "vlm", "--image", tmp_path / "picture.png", "--prompt", "What is it?") for _ in range(2)
    )
    assert (again["reused_tokens"], again["text"]) == (first["prompt_tokens"] - 1, first["text"])
    shutil.rmtree(tmp_path / "vlm")


def test_mistakes_are_named(chat, tmp_path, tiny_models):
    models.picture(0).save(tmp_path / "picture.png")
    assert "cannot look at images" in chat(tiny_models / "llama", "--image", tmp_path / "picture.png", code=1)["error"]
    assert "not UTF-8" in chat(tiny_models / "llama", "--file", tmp_path / "picture.png", code=1)["error"]
    assert "cannot load the model" in chat(tmp_path / "nothing", code=1)["error"]
    (tmp_path / "long.txt").write_text(DOCUMENT * 30)
    assert (
        "context holds 2048"
        in chat(tiny_models / "llama", "--file", tmp_path / "long.txt", "--prompt", "?", code=1)["error"]
    )


@pytest.mark.parametrize(("number", "generating"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_a_signal_closes_it_cleanly(chat, tiny_models, directory, tmp_path, number, generating):
    (tmp_path / "config.toml").write_text('save = "shutdown"')
    command = [
        sys.executable,
        "-m",
        "strata_tiers",
        "chat",
        "--json",
        "--model",
        tiny_models / "llama",
        "--cache-dir",
        directory,
    ]
    command += ["--config", tmp_path / "config.toml", "--max-new-tokens", "2000" if generating else "4"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0
    ) as process:
        process.stdin.write(b"Hello\n" if generating else b"Hello\nAnd again\n")
        seen = b""
        while not (
            len(seen.partition(b"> ")[2]) > 40
            if generating
            else seen.count(b" reused + ") == 2 and seen.endswith(b"> ")
        ):
            seen += (data := process.stderr.read(1))
            assert data, seen
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
        turns = json.loads(process.stdout.read())["turns"]
    assert (process.returncode, len(turns)) == (0, 0 if generating else 2)
    assert generating or turns[1]["reused_tokens"] >= turns[0]["prompt_tokens"]
    again = chat(tiny_models / "llama", "--prompt", "Hello")
    assert again["reused_tokens"] == again["prompt_tokens"] - 1


@pytest.mark.parametrize("source", ["wheel", "git without a compiler"])
def test_it_installs_and_chats_outside_the_checkout(tmp_path, tiny_models, monkeypatch, source):
    def call(*command):
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout

    ignored = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, project := tmp_path / "project", ignore=ignored)
    if source == "wheel":
        call(sys.executable, "-m", "build", project)  # By way of an sdist, so that is whole too.
        (package,) = project.glob("dist/*.whl")
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"],
        ):
            call("git", "-C", project, *arguments)
        package = f"git+{project.as_uri()}"
        for name in ("CC", "CXX"):
            monkeypatch.setenv(name, "no-such-compiler")
    call(sys.executable, "-m", "venv", "--without-pip", "venv")
    call(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", package)
    shutil.rmtree(project)
    # The dependencies are borrowed from this environment. A path line does not bring its editable install along.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert {"py.typed", "kernels.cu"} <= {path.name for path in (site / "strata_tiers").rglob("*")}
    assert json.loads(call("venv/bin/strata-tiers", "doctor", "--json"))["native"]["mode"] == (
        "native" if source == "wheel" else "portable"
    )
    answer = call(
        "venv/bin/strata-tiers",
        "chat",
        "--model",
        tiny_models / "llama",
        "--cache-dir",
        "kv",
        "--prompt",
        "Hi",
        "--max-new-tokens=2",
    )
    assert b" = 0 reused + " in answer
    assert len(json.loads(call("venv/bin/strata-tiers", "ls", "kv", "--json"))["conversations"]) == 1
