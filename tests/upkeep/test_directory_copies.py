"""Only the directory that is used with a bucket speaks for it. `rm` on a backup leaves the bucket alone."""

import errno
import json
import os
import shutil

import pytest

from strata_tiers.cli import main
from strata_tiers.remote import directory_note
from strata_tiers.remote.directory_note import Provenance, note_bucket, provenance_of
from strata_tiers.tiers.directory import REMOTE, REMOTE_ORIGIN

from ..support.engine import tokens
from ..support.machines import share
from .folder_bucket import folder, machine  # noqa: F401 - fixtures.

IDS = tokens(100)
posix_only = pytest.mark.skipif(os.name != "posix", reason="a hard link changes no ctime on Windows")


@pytest.fixture
def original(machine, directory):
    """A directory whose one conversation is in the bucket too."""
    with machine(directory=directory) as engine:
        share(engine, IDS)
    return directory


@pytest.mark.parametrize("copy_file", [shutil.copy2, pytest.param(os.link, marks=posix_only)])
def test_rm_on_a_copy_leaves_the_bucket_and_says_so(folder, machine, original, run, tmp_path, capsys, copy_file):
    copy = shutil.copytree(original, tmp_path / "backup", copy_function=copy_file)
    assert main(["rm", str(copy), "--all", "--dry-run"]) == 0
    assert f"{folder.url} is left alone" in capsys.readouterr().out
    report = run("rm", copy, "--all")
    assert report["remote_left_alone"] == folder.url
    assert "remote_bytes" not in report
    assert run("ls", copy)["conversations"] == []
    assert machine().reach(IDS) == len(IDS)


@posix_only
def test_an_original_that_was_linked_to_does_not_pass_for_a_copy(original, run, tmp_path):
    shutil.copytree(original, tmp_path / "backup", copy_function=os.link)
    assert "the bucket still has its copy" in run("rm", original, "--all", code=1)["error"]


def test_a_renamed_directory_is_still_the_original(folder, original, run, tmp_path):
    assert run("rm", original.rename(tmp_path / "moved"), "--all")["remote_bytes"]
    assert folder.names() == []


@pytest.mark.parametrize(
    ("then", "provenance"),
    [({"device": -1}, Provenance.ORIGINAL), ({"device": -1, "path": "/live"}, Provenance.COPY)],
    ids=["a reboot", "a file system's snapshot"],
)
def test_the_path_or_the_device_must_be_the_same(original, then, provenance):
    file = original / REMOTE_ORIGIN
    file.write_text(json.dumps(json.loads(file.read_text()) | then))
    assert provenance_of(original) is provenance


@pytest.mark.parametrize("origin", [None, "", "[1]"], ids=["the last release's", "empty", "nonsense"])
def test_a_note_that_cannot_be_judged_is_an_error_after_the_local_removal(folder, machine, original, run, origin):
    (original / REMOTE_ORIGIN).unlink()
    if origin is not None:
        (original / REMOTE_ORIGIN).write_text(origin)
    planned = run("rm", original, "--all", "--dry-run", code=1)
    assert "the bucket still has its copy" in planned["error"]
    assert f"--remote {folder.url}" in planned["error"]
    assert run("rm", original, "--all", code=1) == planned
    assert run("ls", original)["conversations"] == []
    assert machine().reach(IDS) == len(IDS)


@pytest.mark.parametrize("lost", [[], [REMOTE_ORIGIN], [REMOTE_ORIGIN, REMOTE]])
def test_remote_names_the_bucket_whatever_the_directory_says(folder, original, run, tmp_path, lost):
    copy = shutil.copytree(original, tmp_path / "backup", ignore=lambda *_: lost)
    assert "must be a URL" in run("rm", copy, "--all", "--remote", "typo", code=1)["error"]
    assert "with a directory" in run("rm", folder.url, "--all", "--remote", folder.url, code=2)["error"]
    assert run("rm", copy, "--all", "--remote", folder.url)["remote_bytes"]
    assert folder.names() == []


def test_an_engine_makes_a_copy_an_original_and_writes_through_no_link(folder, original, tmp_path):
    copy = shutil.copytree(original, tmp_path / "backup", copy_function=os.link)
    before = [(original / name).read_bytes() for name in (REMOTE, REMOTE_ORIGIN)]
    note_bucket(copy, "s3://another")
    assert provenance_of(copy) is Provenance.ORIGINAL
    assert (copy / REMOTE).read_text() == "s3://another\n"
    assert [(original / name).read_bytes() for name in (REMOTE, REMOTE_ORIGIN)] == before


def test_a_full_disk_does_not_keep_an_engine_from_starting(machine, original, tmp_path, monkeypatch, caplog):
    def open_on_a_full_disk(path):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    copy = shutil.copytree(original, tmp_path / "backup")
    monkeypatch.setattr(directory_note, "open_private", open_on_a_full_disk)
    assert machine(directory=copy).reach(IDS) == len(IDS)
    assert provenance_of(copy) is Provenance.UNKNOWN
    assert "--remote" in caplog.text
    assert [path.name for path in copy.glob(f"{REMOTE}*")] == [REMOTE]
