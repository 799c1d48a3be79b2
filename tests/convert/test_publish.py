import signal

import pytest

from shardwright.convert import publish
from shardwright.convert.publish import published
from shardwright.errors import UserError
from tests.support import python


def make(path, kind, text):
    if kind == "folder":
        path.mkdir()
        path = path / text
    path.write_text(text)


def texts(folder):
    return [path.read_text() for path in folder.rglob("*") if path.is_file()]


def test_all_is_synced_before_the_name_appears(tmp_path, monkeypatch):
    out, synced = tmp_path / "deep/out", []
    monkeypatch.setattr(publish, "sync", lambda path: synced.append((path.name, out.exists())))
    with published(out) as partial:
        make(partial, "folder", "new")
    assert synced == [("new", False), ("out", False), ("deep", True)]
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_nothing_is_replaced_unless_asked(tmp_path, kind):
    make(tmp_path / "out", kind, "old")
    with pytest.raises(UserError, match="out exists already"), published(tmp_path / "out"):
        pytest.fail("the work began")
    with pytest.raises(ZeroDivisionError), published(tmp_path / "out", overwrite=True) as partial:
        make(partial, kind, "half")
        raise ZeroDivisionError
    assert texts(tmp_path) == ["old"]
    with published(tmp_path / "out", overwrite=True) as partial:
        make(partial, kind, "new")
    assert texts(tmp_path) == ["new"]


def test_what_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(UserError, match="exists already"), published(tmp_path / "out") as partial:
        make(partial, "file", "ours")
        make(tmp_path / "out", "file", "theirs")
    assert texts(tmp_path) == ["theirs"]


def test_a_file_never_replaces_a_folder(tmp_path):
    make(tmp_path / "out", "folder", "old")
    with pytest.raises(UserError, match="out is a folder"), published(tmp_path / "out", overwrite=True) as partial:
        make(partial, "file", "new")
    assert texts(tmp_path) == ["old"]


def test_an_empty_folder_may_be_filled(tmp_path):
    (tmp_path / "out").mkdir()
    with published(tmp_path / "out") as partial:
        make(partial, "folder", "new")
    assert (tmp_path / "out/new").read_text() == "new"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(tmp_path, number):
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with pytest.raises(KeyboardInterrupt), published(tmp_path / "a/b/out") as partial:
        make(partial, "folder", "half")
        signal.raise_signal(number)
    signal.signal(signal.SIGINT, before[signal.SIGINT])
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGTERM) == before[signal.SIGTERM]


KILLED = """
import os, signal, sys
from pathlib import Path
from shardwright.convert.publish import published

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

with published(Path(sys.argv[1]), overwrite=True) as partial:
    partial.mkdir()
    (partial / "half").write_text("half")
    Path.replace = die if sys.argv[2] == "renaming" else die()
"""


@pytest.mark.parametrize("moment", ["writing", "renaming"])
def test_the_next_attempt_clears_what_a_killed_one_left_and_loses_nothing(tmp_path, moment):
    make(tmp_path / "out", "folder", "old")
    assert python("-c", KILLED, tmp_path / "out", moment).code == -signal.SIGKILL
    assert "half" in texts(tmp_path)
    with pytest.raises(ZeroDivisionError), published(tmp_path / "out", overwrite=True):
        raise ZeroDivisionError
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "out", tmp_path / "out/old"]


def test_a_second_writer_is_refused_and_disturbs_nothing(tmp_path):
    with published(tmp_path / "out") as partial:
        make(partial, "folder", "first")
        with pytest.raises(UserError, match="another process is writing"), published(tmp_path / "out"):
            pytest.fail("the work began")
    assert texts(tmp_path) == ["first"]
