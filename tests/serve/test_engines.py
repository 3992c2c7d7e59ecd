"""The contract of engines/servers/engine.py, for each class. `serve` is not running: the tests call the verbs."""

import asyncio
import http.client
import json
from contextlib import closing, suppress

import aiohttp
import pytest

from strata_tiers.engines.ik import actions as ik_actions
from strata_tiers.engines.ik.server import IkKind, IkServer
from strata_tiers.engines.llama.server import LlamaKind, Version2, Version4
from strata_tiers.engines.servers.actions import EngineChanged, SlotActions, act
from strata_tiers.engines.servers.connection import Connection, EngineError
from strata_tiers.engines.servers.engine import Api, TokenEngine
from strata_tiers.engines.servers.kind import Surroundings
from strata_tiers.engines.servers.scratch import Scratch
from strata_tiers.engines.strata.server import Strata, StrataKind

from ..support import servers
from ..support.servers import TOP_LOGPROBS, Answer, text
from ..support.waiting import eventually
from .chats import assert_same, user
from .conftest import engine_arguments, program_of_version

CLASSES = {"version 2": Version2, "version 4": Version4, "ik": IkServer, "Strata": Strata}


class Subject:
    """An engine's class in front of its server. The slot that is used is the last."""

    def __init__(self, server, kind, runner, scratch):
        self.server, self.kind, self.run, self.scratch = server, kind, runner.run, scratch
        self.connection = Connection(self.run(self._new_session()), server.url)
        self.engine = self.run(self.identify())
        self.slot = self.engine.description.slots - 1

    async def _new_session(self):
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))

    async def identify(self):
        props = await self.connection.call("/props")
        assert self.kind.recognises(props)
        actions = SlotActions(await self.kind.run_of(self.connection, props), self.kind.run_of, self.scratch)
        return await self.kind.identify(self.connection, props, actions, Surroundings(None, has_identity_text=False))

    def chat(self, *messages):
        """The answer counts as read what the class has had the engine read first."""
        engine, read_by_us = self.engine, 0
        if isinstance(engine, TokenEngine) and engine.must_prepare_every_request:
            (prompt,) = self.run(engine.tokenize_chat(self.connection, {"messages": messages}))
            read_by_us = len(prompt) - self.run(engine.prepare_rewind(self.connection, self.slot, prompt, []))
        answer = self.chat_past_the_class(*messages)
        self.run(engine.after_request(self.connection, has_begun=True, is_complete=True))
        answer.reused = max(0, answer.reused - read_by_us)
        return answer

    def chat_past_the_class(self, *messages):
        body = {"messages": messages, "temperature": 0, "max_tokens": 4, "logprobs": True, "top_logprobs": TOP_LOGPROBS}
        pinned = self.engine.pin(Api.CHAT, body, self.slot, may_reuse=True, adapters=[])
        return Answer(self.server.call("/v1/chat/completions", pinned))

    def save(self):
        return self.run(self.engine.save(self.connection, self.slot, 0))

    def restore(self, file):
        self.run(self.engine.restore(self.connection, self.slot, file, []))

    def assert_as_if_read_cold(self, *messages):
        answer = self.chat(*messages)
        self.server.kill()
        self.server.start()
        expected = self.chat_past_the_class(*messages)
        assert expected.reused == 0 and answer.text == expected.text
        if expected.logprobs:
            assert_same(answer, expected)
        return answer


@pytest.fixture(params=CLASSES)
def subject(request, version_of, models, strata, started, tmp_path):
    """Gives one for a kind of model. A llama-server has --cache-reuse, which its class cannot see."""
    subjects = []

    def subject(model):
        if request.param == "Strata":
            server, kind = strata(), StrataKind()
        elif request.param == "ik":  # It cannot run the tiny model with a sliding window.
            program, model = request.getfixturevalue("ik"), "ik hybrid" if model == "hybrid" else "dense"
            arguments = ["-cram", 0, *engine_arguments(models(model), "", program)]
            started.append(server := servers.engine(arguments, tmp_path, program).start())
            kind = IkKind()
        else:
            program = program_of_version(int(request.param[-1]), version_of)
            arguments = ["-cram", 0, *engine_arguments(models(model), "-np 2 --cache-reuse 8")]
            started.append(server := servers.engine(arguments, tmp_path, program).start())
            kind = LlamaKind()
        subjects.append(Subject(server, kind, runner, Scratch(server.slots, tmp_path, lambda: 0)))
        assert type(subjects[-1].engine) is CLASSES[request.param]
        return subjects[-1]

    with asyncio.Runner() as runner:
        yield subject
        for each in subjects:
            runner.run(each.connection.session.close())
            each.scratch.close()


def said(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize("model", ["window", "hybrid"])
def test_after_a_restore_a_slot_holds_that_file_and_nothing_else(subject, model):
    it = subject(model)
    it.chat(user(400, 1))
    file = it.save()
    it.chat(user(280, 2))
    it.restore(file)
    # An edit takes the engine back to a checkpoint, if it has one.
    it.assert_as_if_read_cold(said(text(400, 1)[:330] + text(20, 3)))


def test_a_restored_file_is_reused(subject):
    it = subject("dense")
    first = it.chat(user(400, 1))
    file = it.save()
    it.chat(user(400, 2))
    it.restore(file)
    assert it.assert_as_if_read_cold(user(400, 1), first.message, user(20)).reused >= 400


def test_after_an_erase_a_slot_holds_nothing_unless_the_class_says_that_it_cannot_erase(subject):
    it = subject("hybrid")
    it.chat(user(400))
    is_erased = it.run(it.engine.erase(it.connection, it.slot))
    assert (it.save() is None) == (it.chat(user(400)).reused == 0) == is_erased == it.engine.starts_empty


def test_a_pinned_request_leaves_in_its_slot_only_rows_that_were_computed_for_it(subject):
    it = subject("dense")
    it.chat(said(text(100, 1) + text(200, 2) + text(300, 3)))
    assert it.save()
    assert it.assert_as_if_read_cold(said(text(100, 1) + text(300, 3))).reused < 120


def test_a_restarted_engine_has_the_same_identity_and_is_another_run(subject):
    it = subject("dense")
    it.chat(user(100))
    file = it.save()
    it.server.kill()
    it.server.start()
    for verb in (it.save, lambda: it.restore(file)):
        with pytest.raises(EngineChanged):
            verb()
    assert it.run(it.identify()).description.identity == it.engine.description.identity


def test_a_turn_of_an_ended_run_leaves_the_next_runs_slot_alone(subject):
    it = subject("dense")
    it.chat(user(400, 1))
    file = it.save()
    it.server.kill()
    it.server.start()
    theirs = it.chat_past_the_class(user(400, 2))
    with pytest.raises(EngineChanged):
        it.restore(file)
    with suppress(EngineChanged):
        it.run(it.engine.erase(it.connection, it.slot))
    assert it.chat_past_the_class(user(400, 2), theirs.message, user(20)).reused >= 400


def test_a_file_that_reaches_the_next_run_is_erased(subject, monkeypatch):
    it = subject("dense")
    if not it.engine.starts_empty:
        pytest.skip("Strata cannot erase, and checks each file's model itself")
    it.chat(user(400, 1))
    file, check_run = it.save(), it.engine.actions.check_run

    async def restart_after_the_check(connection):
        await check_run(connection)
        it.server.kill()
        it.server.start()

    monkeypatch.setattr(it.engine.actions, "check_run", restart_after_the_check)
    with pytest.raises(EngineChanged):
        it.restore(file)
    assert it.chat_past_the_class(user(400, 1)).reused == 0


@pytest.mark.parametrize("subject", ["ik"], indirect=True)
def test_ik_saves_nothing_of_a_prompt_whose_client_hung_up_while_it_was_read(subject):
    it = subject("dense")
    it.chat(user(400, 1))
    body = json.dumps({"messages": [user(400, 1), user(7000, 2)], "max_tokens": 500})
    with closing(http.client.HTTPConnection("127.0.0.1", it.server.port)) as client:
        client.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        eventually(lambda: it.server.call("/slots/list")[0]["token_count"] > 1000)
    it.run(it.engine.after_request(it.connection, has_begun=False, is_complete=False))
    file = it.save()
    assert file is None or len(it.engine.description.rows.codec.read(file.path).tokens) < 450


def lose_answers(monkeypatch, fault=lambda action, file: None, dropped=()):
    """From now on ik_llama.cpp answers no slot action, and does not get the `dropped` ones. Returns those sent."""
    sent = []

    async def act_with_no_answer(connection, action, slot, file):
        sent.append(action)
        if action not in dropped:
            with suppress(EngineError, TimeoutError):  # The real engine may lose this answer too.
                await asyncio.wait_for(act(connection, action, slot, file), 0.4)
            await ik_actions.activity_of(connection)  # It is answered once the action is done.
            fault(action, file)
        await asyncio.Event().wait()

    monkeypatch.setattr(ik_actions, "act", act_with_no_answer)
    return sent


@pytest.mark.parametrize("subject", ["ik"], indirect=True)
@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_ik_saves_and_restores_though_it_loses_every_answer(subject, model, monkeypatch, caplog):
    it = subject(model)
    first = it.chat(user(400, 1))
    sent = lose_answers(monkeypatch)
    file = it.save()
    it.chat(user(400, 2))
    it.restore(file)
    assert sent == ["save", "restore", "save"]
    assert caplog.text.count("--threads-http") == 1
    assert it.assert_as_if_read_cold(user(400, 1), first.message, user(20, 3)).reused >= 400


@pytest.mark.parametrize("subject", ["ik"], indirect=True)
def test_ik_takes_no_restore_for_done_that_left_another_chat_of_that_length_in_the_slot(subject, monkeypatch):
    it = subject("dense")
    it.chat(user(400, 1))
    file = it.save()
    it.chat(user(400, 2))
    lose_answers(monkeypatch, dropped=["restore"])
    with pytest.raises(EngineError, match="tries to restore"):
        it.restore(file)


@pytest.mark.parametrize("subject", ["ik"], indirect=True)
@pytest.mark.parametrize("suffix", ["", ".checkpoints"])
def test_ik_takes_no_save_for_done_that_is_cut_short(subject, suffix, monkeypatch):
    def fill_the_disk(action, file):
        path = file.path.with_name(file.name + suffix)
        path.write_bytes(path.read_bytes()[:-1])

    it = subject("hybrid")
    it.chat(user(400, 1))
    lose_answers(monkeypatch, fill_the_disk)
    with pytest.raises(EngineError, match="tries to save"):
        it.save()


@pytest.mark.parametrize("subject", ["ik"], indirect=True)
def test_ik_takes_no_save_for_done_that_had_room_only_for_its_checkpoints(subject, monkeypatch):
    async def save_on_a_full_disk(connection, action, slot, file):
        file.path.touch()
        file.path.with_name(f"{file.name}.checkpoints").write_bytes(bytes(100))
        return {"n_saved": 400, "n_written": 100}

    it = subject("hybrid")
    it.chat(user(400, 1))
    monkeypatch.setattr(ik_actions, "act", save_on_a_full_disk)
    with pytest.raises(EngineError, match="only part of its file"):
        it.save()


@pytest.mark.parametrize("subject", ["version 2"], indirect=True)
def test_a_read_succeeds_though_the_model_would_go_on_with_half_a_character(subject):
    it = subject("half characters")
    for seed in range(5):
        (prompt,) = it.run(it.engine.tokenize_chat(it.connection, {"messages": [user(100, seed)]}))
        it.run(it.engine.read(it.connection, it.slot, prompt, [], rewinds=False))
        assert len(it.engine.description.rows.codec.read(it.save().path).tokens) == len(prompt)
