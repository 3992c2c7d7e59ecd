"""The status page and its JSON. Some tests drive Chromium."""

import json
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from strata_tiers.serve.page import stored

from ..support.engine import HYBRID, tokens
from ..support.network import Network
from ..support.servers import text
from ..support.waiting import eventually
from .chats import SYSTEM, endless, opening, user, went_on

PERSIAN = "می\u200cخواهم یک سفر دریایی برنامه\u200cریزی کنم 👩\u200d💻"  # noqa: RUF001
ACTION = {"X-Strata-Action": "1"}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def visit(browser):
    """Opens a proxy's page. No script of it may fail, and it may ask nothing of another address."""
    pages, faults = [], []

    def visit(proxy, **options):
        page = browser.new_page(http_credentials={"username": "", "password": proxy.key}, **options)
        pages.append(page)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(proxy.url) or faults.append(request.url))
        page.goto(f"{proxy.url}/strata")
        return page

    yield visit
    for page in pages:
        page.close()
    assert faults == []


def status(proxy, **more):
    return proxy.call("/strata/api/status", **more)


def rows(proxy, query="", **more):
    return proxy.call(f"/strata/api/conversations?{query}", **more)["conversations"]


def asking(question):
    return [SYSTEM, {"role": "user", "content": question}]


def dated(day):
    return [{"role": "system", "content": f"{text(200)}\nToday's date is 2026-12-{day}.\n{text(400, 1)}"}, user(100)]


def park_many(engine, count):
    engine.park(tokens(40), keep=True)
    for number in range(count):
        engine.park(tokens(40) + tokens(10 + number, number + 1), title=f"Chat {number:03}")
    engine.close()


def test_new_requests_appear_and_nothing_else_moves(serve, visit):
    proxy = serve("dense", "--api-key key", key="key")
    for number in range(8):
        proxy.chat(asking(f"Question {number}"), max_tokens=1)
    proxy.saved()
    page = visit(proxy, viewport={"width": 1000, "height": 500})
    expect(page.locator("#conversations article")).to_have_count(8)
    page.fill("#search", "question")
    chosen = page.locator("#requests .title", has_text="Question 1")
    chosen.select_text()
    before = chosen.bounding_box(), page.locator("#search").bounding_box(), page.evaluate("scrollY")
    assert before[2] > 0

    proxy.chat(asking("<hr></script>\x1b"), max_tokens=1)
    expect(page.locator("#requests article")).to_have_count(9)
    expect(page.locator("#request-count")).to_have_text("9")
    assert page.evaluate("getSelection().toString()").strip() == "Question 1"
    assert page.input_value("#search") == "question"
    assert chosen.bounding_box() == pytest.approx(before[0], abs=1)
    assert (page.locator("#search").bounding_box(), page.evaluate("scrollY")) == before[1:]
    page.reload()
    expect(page.locator("#conversations")).to_contain_text("<hr></script>")
    assert "<hr></script>" in page.inner_text("#requests") and page.locator("hr").count() == 0
    assert r"'<hr>" in proxy.lines(9)[-1] and "\x1b" not in proxy.output()


def test_it_says_what_is_down_and_recovers(engine, attach, visit):
    bare = engine("dense", "--api-key key", key="key")
    proxy = attach(bare, key="key")
    first = proxy.chat(opening())
    page = visit(proxy.saved())
    expect(page.locator("#engine")).to_have_text("The engine is ready")
    bare.kill()
    expect(page.locator("#engine")).to_contain_text("The engine does not answer")
    assert status(proxy)["totals"]["requests"] == 1
    stranger = {"Authorization": "Bearer another"}
    assert status(proxy, headers=stranger) == {"engine": "down"}
    assert proxy.request("/strata/api/conversations", headers=stranger).status == 503

    proxy.kill()
    expect(page.locator("#engine")).to_contain_text("strata-tiers does not answer")
    proxy.is_ready = lambda: "waiting for the engine" in proxy.output()
    opened_meanwhile = visit(proxy.start())
    expect(opened_meanwhile.locator("#engine")).to_contain_text("The engine does not answer")
    bare.start()
    proxy.chat(went_on(opening(), first))
    for each in (page, opened_meanwhile):
        expect(each.locator("#request-count")).to_have_text("2")
        expect(each.locator("#requests")).to_contain_text("from disk")
        expect(each.locator("#requests article")).to_have_count(1)


def test_it_says_that_the_engine_is_loading_and_recovers(engine, proxy, visit):
    upstream = engine()
    with Network(upstream.port) as network:
        served = proxy(["--upstream", network.url, "--slot-dir", upstream.slots])
        network.fault = lambda request: 503  # llama-server answers so on every route, until its model is loaded.
        page = visit(served)
        expect(page.locator("#engine")).to_contain_text("The engine is loading its model")
        network.heal()
        expect(page.locator("#engine")).to_have_text("The engine is ready")
        served.chat(opening())
        expect(page.locator("#request-count")).to_have_text("1")
        served.stop()


def test_conversations_are_searched_sorted_paged_pinned_and_removed(serve, start, visit, run, directory):
    park_many(start(HYBRID, disk="256MiB"), 200)
    proxy = serve()
    assert (directory / "strata-catalog.sqlite").stat().st_size > stored._SMALL_CATALOG_BYTES
    page = visit(proxy)
    titles = page.locator("#conversations .title")
    expect(page.locator("#range")).to_have_text("1–20 of 200")  # noqa: RUF001
    page.click("#next")
    expect(titles.first).to_have_text("Chat 179")
    page.select_option("#sort", "title")
    expect(titles.first).to_have_text("Chat 000")
    page.fill("#search", "chat 007")
    expect(titles).to_have_text(["Chat 007"])
    expect(page.locator("#conversations")).to_contain_text(
        "Checkpoints at 40 · 57. Shares its first 40 tokens with “Chat"
    )

    page.click("text=/^Pin$/")
    expect(page.locator(".badge")).to_have_text("Pinned")
    assert [row["title"] for row in run("ls", directory)["conversations"] if row["pinned"]] == ["Chat 007"]
    page.on("dialog", lambda dialog: dialog.accept())
    page.click("text=Remove")
    expect(page.locator("#conversations")).to_have_text("No title has that text.")
    assert run("stats", directory)["conversations"] == 199
    for query in ("sort=colour", "offset=-1", "limit=x"):
        assert proxy.request(f"/strata/api/conversations?{query}").status == 400


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_on_a_phone_all_is_on_the_screen(serve, visit, scheme):
    proxy = serve()
    for messages in (asking(PERSIAN), asking("x" * 200), dated(30), dated(31)):
        proxy.chat(messages, max_tokens=1)
    page = visit(proxy.saved(), viewport={"width": 360, "height": 740}, color_scheme=scheme)
    expect(page.locator("#conversations")).to_contain_text(PERSIAN)
    expect(page.locator("#requests del").first).to_be_visible()
    outside = "each => each.getBoundingClientRect().right > innerWidth || each.getBoundingClientRect().left < 0"
    assert page.evaluate(f"[...document.querySelectorAll('body *')].filter({outside}).length") == 0
    red = int(page.evaluate("getComputedStyle(document.body).backgroundColor").removeprefix("rgb(").split(",")[0])
    assert (red < 128) == (scheme == "dark")


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.parametrize("is_restarted", [False, True], ids=["in the slot", "on disk"])
def test_a_changed_date_is_explained(serve, kind, is_restarted):
    proxy = serve(kind, idle=0 if is_restarted else 60)
    first = proxy.chat(dated(30))
    if is_restarted:
        proxy.saved().restart()
    proxy.chat(went_on(dated(31), first))
    eventually(lambda: status(proxy)["requests"] and status(proxy)["requests"][0]["change"])
    request = status(proxy)["requests"][0]
    change = request["change"]
    assert change["before"].endswith("2026-12-3") and (change["old"][:2], change["new"][:2]) == ("0.", "1.")
    assert request["title"] == text(100)[:80].strip() and "--steady-prompts" in request["advice"]
    seconds = {each["stage"]: each["seconds"] for each in request["stages"]}
    assert 0 < seconds["reading the prompt"] < request["seconds"] == pytest.approx(sum(seconds.values()))


def test_a_running_request_shows_what_it_waits_for(serve):
    proxy = serve()
    with endless(proxy, asking("First")):
        waiting = threading.Thread(target=proxy.chat, args=[asking("Second")])
        waiting.start()
        expected = [("Second", "waiting for a free slot"), ("First", "writing the answer")]
        eventually(lambda: [(each["title"], each["stage"]) for each in status(proxy)["running"]] == expected)
    waiting.join()
    eventually(lambda: not status(proxy)["running"])
    assert "waiting for a free slot" in [each["stage"] for each in status(proxy)["requests"][0]["stages"]]


def test_the_totals_outlive_a_restart_and_agree_with_stats(serve, run, directory):
    proxy = serve("dense", "--api-key key", key="key", idle=600)
    first = proxy.chat(opening(length=3000))
    proxy.stop()
    proxy.start().chat(went_on(opening(length=3000), first))
    assert proxy.request("/v1/chat/completions", {"messages": opening()}, {"Authorization": ""}).status == 401
    assert proxy.request("/v1/nothing", {"messages": opening()}).status == 404
    assert proxy.request("/v1/chat/completions", {"messages": 5}).status >= 400
    proxy.lines(1)
    shown, counted = status(proxy), run("stats", directory)
    assert shown["totals"] == {name: counted[name] for name in shown["totals"]}
    assert shown["totals"]["requests"] == sum(day["requests"] for day in shown["days"]) == 2
    assert shown["totals"]["saved_s"] > 0


def test_each_key_sees_and_changes_only_its_own(serve):
    proxy = serve("dense", "--api-key one,two", key="one")
    two = {"Authorization": "Bearer two"}
    for question, headers in [("Mine", None), ("Also mine", None), ("Theirs", two)]:
        proxy.chat(asking(question), headers)
    assert "Mine" not in json.dumps(status(proxy.saved(), headers=two))
    proxy.restart()
    assert [row["title"] for row in rows(proxy, "sort=title")] == ["Also mine", "Mine"]
    (theirs,) = rows(proxy, headers=two)
    assert (theirs["title"], theirs["shared_tokens"]) == ("Theirs", 0)
    assert [status(proxy, headers=each)["totals"]["requests"] for each in (None, two)] == [2, 1]

    path = f"/strata/api/conversations/{theirs['id']}/remove"
    forged = [
        {},
        ACTION | {"Origin": "http://other.test"},
        ACTION | {"Origin": "null"},
        ACTION | {"Sec-Fetch-Site": "same-site"},
    ]
    assert {proxy.request(path, b"", two | headers).status for headers in forged} == {403}
    assert proxy.request(path, b"", ACTION).status == proxy.request(path, None, two | ACTION).status == 404
    assert "Access-Control-Allow-Headers" not in proxy.request(path, None, two, "OPTIONS").headers
    assert rows(proxy, headers=two) == [theirs]
    proxy.call(path, b"", headers=two | ACTION)
    assert rows(proxy, headers=two) == [] and len(rows(proxy)) == 2


def test_a_directory_that_cannot_be_written_is_a_warning(serve, directory):
    proxy = serve()
    assert status(proxy)["warnings"] == []
    shutil.rmtree(directory)
    directory.touch()  # Root ignores permissions, but cannot write into this either.
    proxy.chat(opening())
    eventually(lambda: any("cannot save" in warning for warning in status(proxy)["warnings"]))
    assert "cannot be written to" in status(proxy)["warnings"][0]


def test_an_upgrade_that_misses_says_what_differs_and_how_to_free_the_space(serve, run):
    earlier = serve()
    earlier.chat(opening())
    earlier.stop()
    unchanged = serve()
    assert status(unchanged)["warnings"] == []
    unchanged.stop()
    proxy = serve("dense", "-ctk f16 -ctv f16")
    (warning,) = status(proxy)["warnings"]
    assert warning in proxy.output() and "computes other bits" in warning and "another layout" in warning
    assert run(*warning.split("`")[1].split()[1:])["bytes"] > 0
    assert rows(proxy) == [] and status(proxy)["warnings"] == []


@pytest.mark.parametrize("kind", ["hybrid", "Strata"])
def test_an_exported_chat_hits_under_another_serve(serve, strata, attach, run, directory, tmp_path, kind):
    def serving(**settings):
        return attach(strata(), **settings) if kind == "Strata" else serve(kind, **settings)

    source = serving()
    messages = went_on(opening(), source.chat(opening()))
    answer = source.chat(messages)
    (row,) = rows(source.saved())
    run("export", directory, row["id"], "--output", tmp_path / "file")
    target = serving(directory=str(tmp_path / "target"), block="256KiB")
    run("import", tmp_path / "target", tmp_path / "file")
    ours, expected = (each.chat(went_on(messages, answer)) for each in (target, source))
    assert ours.text == expected.text and ours.reused > 0.9 * answer.prompt

    target.stop()
    run("rm", tmp_path / "target", *(row["id"] for row in run("ls", tmp_path / "target")["conversations"]))
    assert run("stats", tmp_path / "target")["payload_bytes"] < 100  # Only the note of the engine's speed.
