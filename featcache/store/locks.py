"""Locks between processes, also on file systems where `flock` fails or holds on one machine only, as on some clusters.

Where it fails, a process holds the lock NAME by creating `NAME.claim`, which only one can do. Machines that share a
folder may differ, so a process that has the system's lock passes through the claim too, and then keeps `NAME.held`
for the others to see. It changes that file every second: a process on another machine that is granted the same lock
can thus tell whether the file's owner has died.
"""

import errno
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event, Thread

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from featcache.progress import Progress
from featcache.store.checksummed import refuse_link

SILENT_SECONDS = 1.0
"""How long a process waits before it says so."""
BEAT_SECONDS, DEAD_SECONDS, POLL_SECONDS = 1.0, 30.0, 0.05


def system_lock(path: Path, timeout: float = -1) -> BaseFileLock:
    """A lock that the operating system releases if the process dies. Taking it raises OSError if there are none."""
    return FileLock(path, timeout, fallback_to_soft=False)


@contextmanager
def exclusive(path: Path, progress: Progress) -> Iterator[None]:
    """Wait until no other process holds the lock `path` of a cache, and hold it.

    Without the system's lock nothing expires, as nothing would then tell a suspended writer from a dead one.
    """
    claim, held = path.with_suffix(".claim"), path.with_suffix(".held")
    for file in (path, claim, held):
        refuse_link(file)
    waiting = f"Waiting for another process that is writing to {path.parent.parent}."

    def warn_of(file: Path) -> None:
        progress.warn(f"{waiting} If that process was killed, delete {file.absolute()}.")

    with ExitStack() as locks:
        try:
            locks.enter_context(_acquired(system_lock(path), partial(progress.note, waiting)))
        except OSError:  # if the folder itself is at fault, the claim fails too
            locks.enter_context(_acquired(SoftFileLock(claim), partial(warn_of, claim)))
            _outlast(held, float("inf"), partial(warn_of, held))
        else:
            with _acquired(SoftFileLock(claim), partial(warn_of, claim)):
                if not _beat_in(held).startswith(_machine()):
                    _outlast(held, _patience(held), partial(progress.note, waiting))
                locks.enter_context(_beating(held))
        yield


@contextmanager
def _acquired(lock: BaseFileLock, announce: Callable[[], None]) -> Iterator[None]:
    try:
        lock.acquire(timeout=SILENT_SECONDS)
    except Timeout:
        announce()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _beating(held: Path) -> Iterator[None]:
    """Keep this machine's name and an ever new number in `held`."""
    done, machine = Event(), _machine()

    def write(mode: str) -> None:
        with held.open(mode) as file:
            file.write(machine + uuid.uuid4().bytes)

    def beat() -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(OSError):
                write("r+b")

    held.unlink(missing_ok=True)
    write("xb")
    (thread := Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):  # Windows, while a waiting process reads it
            held.unlink()


def _outlast(held: Path, patience: float, announce: Callable[[], None]) -> None:
    """Wait until `held` is gone, or has not changed for `patience` seconds."""
    last, changed = _beat_in(held), time.monotonic()
    if last:
        announce()
    while last and time.monotonic() - changed < patience:
        time.sleep(POLL_SECONDS)
        if (beat := _beat_in(held)) != last:
            last, changed = beat, time.monotonic()


def _patience(held: Path) -> float:
    """How long to watch `held`. If it is old already, a few beats will do: a killed job leaves one for each rank."""
    age = 0.0
    with suppress(OSError):
        age = max(age, time.time() - held.stat().st_mtime)
    return max(DEAD_SECONDS - age, DEAD_SECONDS / 10)  # not zero, since the machines' clocks may differ


def _beat_in(held: Path) -> bytes:
    """The file's content, and not its time, since NFS refreshes what it knows of a file when that is opened."""
    try:
        return held.read_bytes()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):  # ESTALE: another machine has just deleted it
            return b""
        raise


def _machine() -> bytes:
    return f"{socket.gethostname()}\n".encode()
