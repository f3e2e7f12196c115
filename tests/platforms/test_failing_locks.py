"""File systems on which `flock` fails: with ENOSYS as on Lustre without its option, or with ENOLCK as on NFS."""

import errno
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from featcache import open_cache, train_heads
from featcache.heads.sweep.run_folder import drafting
from featcache.progress import Progress
from featcache.store.writer import writing

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.filterwarnings("error:flock")
MAIN = threading.main_thread()
every_failure = pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)


@pytest.fixture
def break_flock(monkeypatch):
    """Makes `flock` fail with a code, or work with None. Other threads stand for another machine, with its own code."""
    working = fcntl.flock

    def change(here, elsewhere=None):
        def flock(*arguments):
            if code := here if threading.current_thread() is MAIN else elsewhere:
                raise OSError(code, os.strerror(code))
            working(*arguments)

        monkeypatch.setattr(fcntl, "flock", flock)

    return change


class Waiting(Progress):
    def __init__(self):
        self.began = threading.Event()

    def note(self, message):
        if message.startswith("Waiting"):
            self.message = message
            self.began.set()

    warn = note


def waiting_writer(imported, count):
    progress = Waiting()
    thread = threading.Thread(target=imported, args=(count,), kwargs={"progress": progress}, daemon=True)
    thread.start()
    assert progress.began.wait(10)
    return thread, progress.message


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("featcache.store.locks.SILENT_SECONDS", 0.05)


@every_failure
def test_a_cache_is_written_and_trained_on(imported, break_flock, code):
    break_flock(code)
    vectors = imported(40)
    assert_array_equal(open_cache("cache").features(), vectors)
    assert list(train_heads("cache", "auto").results.index) == ["auto"]
    assert [path.name for path in Path("runs").iterdir()] == ["cache-1"]


@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.parametrize(
    ("first", "second"), [(errno.ENOSYS, errno.ENOLCK), (None, errno.ENOSYS), (errno.ENOLCK, None)]
)
def test_a_second_writer_waits_whichever_of_them_can_lock(imported, break_flock, first, second, rank):
    imported(20)
    break_flock(first, second)
    with writing(Path("cache"), Progress(), rank=rank):
        thread, _ = waiting_writer(imported, 40)
        thread.join(0.1)
        assert len(open_cache("cache").table) == 20
    thread.join()
    assert len(open_cache("cache").table) == 40


def test_locks_that_hold_on_one_machine_only_do_not_let_a_second_writer_in(imported, monkeypatch):
    imported(20)
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
    monkeypatch.setattr("featcache.store.locks._machine", lambda: f"{threading.current_thread() is MAIN}\n".encode())
    monkeypatch.setattr("featcache.store.locks.BEAT_SECONDS", 0.01)
    monkeypatch.setattr("featcache.store.locks.DEAD_SECONDS", 0.7)
    with writing(Path("cache"), Progress()):
        thread, _ = waiting_writer(imported, 40)
        thread.join(1)
        assert thread.is_alive()
        assert len(open_cache("cache").table) == 20
    thread.join()
    assert len(open_cache("cache").table) == 40


def test_where_locks_work_a_writer_that_died_on_another_machine_is_replaced(imported, monkeypatch):
    imported(20)
    monkeypatch.setattr("featcache.store.locks.DEAD_SECONDS", 0.1)
    Path("cache/locks/writer.held").write_text("another-node\n1")
    assert len(imported(40)) == len(open_cache("cache").table)


def test_a_writer_that_died_on_this_machine_is_not_waited_for(imported, break_flock):
    imported(20)
    code = (
        "import fcntl, os, pathlib, featcache.store.locks as locks\n"
        "def fail(*arguments): raise OSError(37, '')\n"
        "fcntl.flock = fail\n"
        "with locks.exclusive(pathlib.Path('cache/locks/writer'), locks.Progress()): os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    break_flock(errno.ENOLCK)
    assert len(imported(40)) == len(open_cache("cache").table)


@pytest.mark.parametrize("name", ["writer.claim", "writer.held"])
def test_what_a_writer_on_another_machine_left_is_named_and_never_broken(imported, break_flock, name):
    imported(20)
    (left := Path("cache/locks", name)).write_text("1\nanother-node\n")
    os.utime(left, (1, 1))
    break_flock(None, errno.ENOSYS)
    thread, message = waiting_writer(imported, 40)
    assert f"delete {left.absolute()}" in message
    assert len(open_cache("cache").table) == 20
    left.unlink()
    thread.join()
    assert len(open_cache("cache").table) == 40


@every_failure
def test_a_live_draft_survives_a_machine_that_can_lock_and_an_old_one_is_cleared(tmp_path, break_flock, code):
    (old := tmp_path / f".unfinished-{'0' * 32}").mkdir()
    os.utime(old, (1, 1))
    break_flock(code)
    with drafting(tmp_path / "first", "") as draft:
        assert not old.exists()
        break_flock(None)
        with drafting(tmp_path / "second", ""):
            assert draft.folder.exists()
