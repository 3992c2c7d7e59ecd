"""`chat`, and the two ways to install it."""

import base64
import io
import json
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")

from PIL import ExifTags, Image

from strata_tiers import Config
from strata_tiers.cli import main
from strata_tiers.cli.conversation import read_picture
from strata_tiers.engines.transformers import CachedModel

from ..support import models

ROOT = Path(__file__).parents[2]
DOCUMENT = "The harbour at Bergen took in timber and salt. " * 12


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOL_LM)
    for kind in ("llama", "qwen3_5_text"):
        models.tiny(kind, vocab_size=len(tokenizer)).save_pretrained(folder / kind)
        tokenizer.save_pretrained(folder / kind)
    return folder


@pytest.fixture
def chat(run, directory, tmp_path):
    """Runs `chat` with short replies, and gives its report. DOCUMENT is in `tmp_path / "document.txt"`."""
    (tmp_path / "document.txt").write_text(DOCUMENT, "utf-8-sig")

    def chat(model, *more, **keywords):
        return run("chat", "--model", model, "--cache-dir", directory, "--max-new-tokens", 4, *more, **keywords)

    return chat


def test_a_document_is_read_once(chat, tmp_path):
    document = tmp_path / "document.txt"
    first = chat(models.SMOL_LM, "--file", document, "--prompt", "Where?")
    again = chat(models.SMOL_LM, "--file", document, "--prompt", "Where?")
    other = chat(models.SMOL_LM, "--file", document, "--prompt", "What?")
    assert first["reused_tokens"] == 0
    assert again["reused_tokens"] == first["prompt_tokens"] - 1
    assert first["text"] == again["text"] != ""
    assert first["prompt_tokens"] - 10 < other["reused_tokens"] < again["reused_tokens"]
    assert first["ttft_s"] > 0


def test_another_dtype_reads_again(chat, tiny_models):
    dtypes = ("float32", "bfloat16", "float32")
    turns = [chat(tiny_models / "llama", "--prompt", "Where?", "--dtype", dtype) for dtype in dtypes]
    assert [turn["reused_tokens"] for turn in turns] == [0, 0, turns[0]["prompt_tokens"] - 1]


def test_a_hybrid_keeps_the_state_after_the_document(chat, tmp_path, tiny_models):
    model = tiny_models / "qwen3_5_text"
    chat(model, "--file", tmp_path / "document.txt", "--prompt", "Where?")
    other = chat(model, "--file", tmp_path / "document.txt", "--prompt", "What?")
    assert other["prompt_tokens"] - 10 < other["reused_tokens"]


def test_an_image_is_looked_at_once(chat, tmp_path):
    model = tmp_path / "vlm"
    transformers.AutoModelForImageTextToText.from_pretrained(models.SMOL_VLM, dtype="float32").save_pretrained(model)
    transformers.AutoProcessor.from_pretrained(models.SMOL_VLM, do_image_splitting=False).save_pretrained(model)
    models.picture(0).save(tmp_path / "picture.png")
    first = chat(model, "--image", tmp_path / "picture.png", "--prompt", "What is it?")
    again = chat(model, "--image", tmp_path / "picture.png", "--prompt", "What is it?")
    assert again["reused_tokens"] == first["prompt_tokens"] - 1
    assert again["text"] == first["text"]
    shutil.rmtree(model)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_document_is_the_same_in_any_encoding(chat, tmp_path, tiny_models, encoding):
    for each, newline in [("utf-8", "\n"), (encoding, "\r\n")]:
        path = tmp_path / "other.txt"
        path.write_text("The caf\u00e9\u2019s log.\n" * 3, each, newline=newline)
        turn = chat(tiny_models / "llama", "--file", path, "--prompt", "Who?")
    assert turn["reused_tokens"] == turn["prompt_tokens"] - 1


EACH_MESSAGE = "{% for m in messages %}MESSAGE{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
PLAIN = "{{ m.role }}: {{ m.content }}\n"
TEMPLATES = {
    "refuses a system message": "{{ raise_exception('no') if m.role == 'system' }}" + PLAIN,
    "drops it": "{% if m.role != 'system' %}" + PLAIN + "{% endif %}",
    "moves it": (
        "{% if m.role != 'system' %}{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        + PLAIN
        + "{% endif %}"
    ),
    "stamps the time": "{{ strftime_now('%d %b %Y %S.%f') if loop.first }}" + PLAIN,
    "counts the messages": "{{ messages | length }}" + PLAIN,
}


@pytest.mark.parametrize("habit", TEMPLATES)
def test_a_document_is_read_once_whatever_the_template_does(chat, tmp_path, tiny_models, capsys, directory, habit):
    model = shutil.copytree(tiny_models / "llama", tmp_path / "model")
    (model / "chat_template.jinja").write_text(EACH_MESSAGE.replace("MESSAGE", TEMPLATES[habit]))
    first = chat(model, "--file", tmp_path / "document.txt", "--prompt", "Who?")
    other = chat(model, "--file", tmp_path / "document.txt", "--prompt", "Why?")
    assert first["prompt_tokens"] > 120
    assert other["prompt_tokens"] - other["reused_tokens"] < 12
    words = ["chat", "--model", model, "--cache-dir", directory, "--max-new-tokens=2", "--continue", "--prompt", "And?"]
    assert main([*map(str, words)]) == 0
    said = capsys.readouterr().out
    is_hopeless = habit == "counts the messages"
    reused_tokens = int(re.search(r"= (\d+) reused", said)[1])
    assert (reused_tokens < 120) == is_hopeless
    assert ("will be read again" in said) == is_hopeless
    assert ("is told the date" in said) == (habit == "stamps the time")


def test_it_continues_its_last_conversation_until_that_is_removed(chat, run, tmp_path, tiny_models, directory):
    model = tiny_models / "llama"
    assert "no conversation to continue" in chat(model, "--continue", code=1)["error"]
    first = chat(model, "--file", tmp_path / "document.txt", "--prompt", "Where is the SECRET?")
    again = chat(model, "--continue", "--prompt", "And then?")
    assert again["prompt_tokens"] > again["reused_tokens"] >= first["prompt_tokens"]
    (listed,) = run("ls", directory)["conversations"]
    assert listed["title"] == "Where is the SECRET?"
    run("rm", directory, listed["id"])
    assert not any(word in path.read_bytes() for path in directory.iterdir() for word in (b"SECRET", b"Bergen"))
    assert "no conversation to continue" in chat(model, "--continue", code=1)["error"]


def test_it_says_why_it_missed(tiny_models, directory, capsys):
    command = ["chat", f"--model={tiny_models / 'llama'}", f"--cache-dir={directory}", "--max-new-tokens=2"]
    for question, why in [("Where is it?", "nothing stored begins like it"), ("Where was it?", "before ' was it?")]:
        main([*command, "--prompt", question])
        assert why in capsys.readouterr().out


def test_a_picture_is_seen_as_a_viewer_shows_it(tmp_path):
    def seen(picture, name, **options):
        picture.save(tmp_path / name, **options)
        return Image.open(io.BytesIO(base64.b64decode(read_picture(tmp_path / name))))

    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6  # A quarter turn.
    assert seen(Image.new("RGB", (8, 2)), "turned.jpg", exif=turned).size == (2, 8)
    for picture, options in [(Image.new("RGBA", (2, 2)), {}), (Image.new("P", (2, 2)), {"transparency": 0})]:
        assert seen(picture, "clear.png", **options).getpixel((0, 0)) == (255, 255, 255)
    assert seen(Image.new("I;16", (2, 2), 257 * 100), "deep.png").getpixel((0, 0)) == (100, 100, 100)


def test_the_adapter_takes_a_title_from_the_first_user_message(tiny_models, run, directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models / "llama")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_models / "llama")
    system = {"role": "system", "content": DOCUMENT * 9}
    for titles, question in [(True, "What   came\nin?"), (True, "Who?"), (False, "Private")]:
        turns = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": "Salt."},
            {"role": "user", "content": "So?"},
        ]
        inputs = tokenizer.apply_chat_template([system, *turns], add_generation_prompt=True, return_tensors="pt")
        config = Config(directory / str(titles), ram="64MiB", titles=titles)
        with CachedModel(model, config, tokenizer=tokenizer) as cached:
            cached.generate(**inputs, max_new_tokens=2)
    assert sorted(each["title"] for each in run("ls", directory / "True")["conversations"]) == ["What came in?", "Who?"]
    assert b"Private" not in (directory / "False" / "strata-catalog.sqlite").read_bytes()


def test_mistakes_are_named(chat, tmp_path, tiny_models):
    models.picture(0).save(tmp_path / "picture.png")
    assert "cannot look at images" in chat(tiny_models / "llama", "--image", tmp_path / "picture.png", code=1)["error"]
    assert "not text" in chat(tiny_models / "llama", "--file", tmp_path / "picture.png", code=1)["error"]
    assert "cannot load the model" in chat(tmp_path / "nothing", code=1)["error"]
    (tmp_path / "long.txt").write_text(DOCUMENT * 30)
    report = chat(tiny_models / "llama", "--file", tmp_path / "long.txt", "--prompt", "?", code=1)
    assert "context holds 2048" in report["error"]


@pytest.mark.parametrize(("number", "generating"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_a_signal_closes_it_cleanly(chat, tiny_models, directory, tmp_path, number, generating):
    def is_time_to_signal(seen):
        if generating:
            _, _, reply_so_far = seen.partition(b"> ")
            return len(reply_so_far) > 40
        return seen.count(b" reused + ") == 2 and seen.endswith(b"> ")  # It asks for a third question.

    (tmp_path / "config.toml").write_text('save = "shutdown"')
    command = [sys.executable, "-m", "strata_tiers", "chat", "--json"]
    command += ["--model", tiny_models / "llama", "--cache-dir", directory]
    command += ["--config", tmp_path / "config.toml", "--max-new-tokens", "2000" if generating else "4"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0
    ) as process:
        process.stdin.write(b"Hello\n" if generating else b"Hello\nAnd again\n")
        seen = b""
        while not is_time_to_signal(seen):
            data = process.stderr.read(1)
            assert data, seen
            seen += data
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
        turns = json.loads(process.stdout.read())["turns"]
    assert process.returncode == 0
    if generating:
        assert len(turns) == 0
    else:
        assert len(turns) == 2
        assert turns[1]["reused_tokens"] >= turns[0]["prompt_tokens"]
    again = chat(tiny_models / "llama", "--prompt", "Hello")
    assert again["reused_tokens"] == again["prompt_tokens"] - 1


@pytest.mark.parametrize("source", ["wheel", "git without a compiler"])
@pytest.mark.slow
def test_it_installs_and_chats_outside_the_checkout(tmp_path, tiny_models, monkeypatch, source):
    def call(*command):
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout

    ignored = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    project = tmp_path / "project"
    shutil.copytree(ROOT, project, ignore=ignored)
    if source == "wheel":
        call(sys.executable, "-m", "build", project)  # By way of an sdist, so that is whole too.
        (package,) = project.glob("dist/*.whl")
    else:
        call("git", "-C", project, "init")
        call("git", "-C", project, "add", ".")
        call("git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All")
        package = f"git+{project.as_uri()}"
        for name in ("CC", "CXX"):
            monkeypatch.setenv(name, "no-such-compiler")
    call(sys.executable, "-m", "venv", "--without-pip", "venv")
    call(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", package)
    shutil.rmtree(project)
    # The dependencies are borrowed from this environment. A path line does not bring its editable install along.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert {"py.typed", "kernels.cu", "status.html"} <= {path.name for path in (site / "strata_tiers").rglob("*")}
    report = json.loads(call("venv/bin/strata-tiers", "doctor", "--json"))
    assert report["native"]["mode"] == ("native" if source == "wheel" else "portable")
    options = ["--model", tiny_models / "llama", "--cache-dir", "kv", "--prompt", "Hi", "--max-new-tokens=2"]
    answer = call("venv/bin/strata-tiers", "chat", *options)
    assert b" = 0 reused + " in answer
    assert len(json.loads(call("venv/bin/strata-tiers", "ls", "kv", "--json"))["conversations"]) == 1
