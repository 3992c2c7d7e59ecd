"""Ctrl-C, a kill and scratch files, with the stand-in for Strata as the engine. `make test-wine` runs this too."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from strata_tiers.engines.servers import mapping
from strata_tiers.engines.servers.scratch import Scratch

from ..support.servers import Proxy, is_running, strata_command
from ..support.waiting import eventually
from .chats import opening, went_on

IS_WINDOWS = sys.platform == "win32"
# Joins the console of the process that it is given, and presses Ctrl-C there.
PRESS_CTRL_C = """
import ctypes, sys
kernel32 = ctypes.WinDLL("kernel32")
kernel32.FreeConsole()
assert kernel32.AttachConsole(int(sys.argv[1]))
kernel32.SetConsoleCtrlHandler(None, True)
assert kernel32.GenerateConsoleCtrlEvent(0, 0)
"""


class InTerminal(Proxy):
    """It has a console or a process group of its own, as it would in the foreground of a terminal."""

    def start(self):
        self.popen_options = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {"process_group": 0}
        return super().start()

    def press_ctrl_c(self):
        if IS_WINDOWS:
            subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(self.process.pid)], check=True)
        else:
            os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@pytest.fixture
def temporary_folder(tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    return folder


@pytest.fixture
def terminal(started, tmp_path, directory, temporary_folder):
    def terminal(idle, **config):
        (path := tmp_path / "strata.json").write_text(json.dumps({"args": []} | config))
        options = ["--cache-dir", directory, "--ram", "32MiB", "--disk", "256MiB", "--idle", idle]
        environment = dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(temporary_folder))
        started.append(InTerminal([*options, "--", *strata_command(path)], tmp_path, environment=environment))
        return started[-1].start()

    return terminal


def slot_files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_ctrl_c_saves_before_the_engine_ends(terminal):
    proxy = terminal(idle=3600)
    messages, processes = went_on(opening(), proxy.chat(opening())), proxy.descendants()
    assert proxy.press_ctrl_c() == 0 and "starting it again" not in proxy.output()
    eventually(lambda: not any(map(is_running, processes)))
    assert proxy.start().chat(messages).reused > 800


def test_a_kill_ends_the_engine_with_its_child_and_leaves_no_file(terminal, tmp_path):
    proxy = terminal(idle=0, slot_save_path=str(slots := tmp_path / "slots"))
    proxy.chat(opening())
    (lock,), processes = slots.glob("*.lock"), proxy.saved().descendants()
    (slots / f".{lock.stem}-7.0123.tmp").touch()  # What Strata leaves if it ends during a save.
    proxy.kill()
    assert len(processes) >= 3, "the janitor, the server and the engine proper"
    eventually(lambda: not any(map(is_running, processes)) and not list(slots.iterdir()))


@pytest.mark.parametrize("file_version", [1, 2], ids=["rows", "whole files"])
def test_each_scratch_file_goes_once_it_has_been_used(terminal, tmp_path, temporary_folder, file_version):
    folder = temporary_folder if IS_WINDOWS else tmp_path / "slots"
    config = {} if IS_WINDOWS else {"slot_save_path": str(folder)}
    proxy, chats = terminal(idle=0, stand_in={"file_version": file_version}, **config), [opening(0), opening(1)]
    for turn in range(2):
        for index, messages in enumerate(chats):
            answer = proxy.chat(messages)
            assert turn == 0 or answer.reused > 800
            chats[index] = went_on(messages, answer)
    proxy.saved()
    assert list(folder.glob("strata-scratch-*"))
    eventually(lambda: not slot_files(folder))


def test_a_file_that_could_not_be_removed_goes_later(tmp_path):
    scratch = Scratch(tmp_path, tmp_path, lambda: 0)
    file = scratch.new(10)
    data = mapping.create(file.path, [10])
    (unfinished := tmp_path / f".{file.name}.0123.tmp").touch()
    file.remove()
    assert file.path.exists() == IS_WINDOWS and not unfinished.exists()
    del data
    scratch.new(10)
    assert not file.path.exists()
    scratch.close()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
@pytest.mark.parametrize(("needed", "is_in_ram"), [(1000, True), (1 << 50, False)])
def test_an_engine_that_refuses_links_gets_one_folder_for_all_its_files(tmp_path, needed, is_in_ram):
    scratch = Scratch(None, tmp_path / "spill", lambda: 1 << 40, room_in_one_folder=needed)
    file = scratch.new(1 << 50)
    assert file.path == file.link and file.path.is_relative_to(Path("/dev/shm") if is_in_ram else tmp_path)
    scratch.close()
