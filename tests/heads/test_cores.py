"""Small heads train side by side, and give what they give one by one."""

import errno
import multiprocessing
import os
import subprocess
import sys

import pytest
import torch

from featcache import FeatcacheError, train_heads
from featcache.heads.sweep.fitter import Fitter
from featcache.heads.training import fitting, forking, stage_store
from featcache.progress import Progress

pytestmark = pytest.mark.skipif(not forking.FORKS, reason="only Linux forks")
QUICK = {"settings": {"epochs": 2, "width": 16}, "seeds": 2, "folds": 2, "device": "cpu"}


@pytest.fixture(autouse=True)
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert (torch.get_num_threads(), multiprocessing.active_children()) == (2, [])
    torch.set_num_threads(threads)


class Notes(Progress):
    def __init__(self):
        self.warnings = []
        self.warn = self.warnings.append

    def note(self, message):
        self.last = message


def weights(run):
    return [file.read_bytes() for file in sorted(run.path.glob("variants/*/weights.safetensors"))]


def test_forked_fits_equal_those_of_one_process_and_are_counted_alike(make_cache, monkeypatch):
    here, train, notes = [], fitting.train_stage, [Notes(), Notes()]
    monkeypatch.setattr(fitting, "train_stage", lambda *arguments: here.append(1) or train(*arguments))
    forked = train_heads(make_cache(), ["mlp", "cmltnet", "auto"], progress=notes[0], **QUICK)
    assert not here
    monkeypatch.setattr(Fitter, "fit_small", lambda *_: None)
    alone = train_heads(make_cache(name="other"), ["mlp", "cmltnet", "auto"], progress=notes[1], **QUICK)
    assert len(here) == 2 * 3 * (1 + 4)
    assert weights(forked) == weights(alone)
    assert forked.results.equals(alone.results)
    assert {note.last.partition(" in ")[0] for note in notes} == {"Trained 33 stages and reused 0"}


def test_the_fits_of_processes_that_die_are_done_again(make_cache, monkeypatch):
    whole, parent, train = train_heads(make_cache(), "mlp", **QUICK), os.getpid(), fitting.train_stage
    monkeypatch.setattr(fitting, "train_stage", lambda *given: train(*given) if os.getpid() == parent else os._exit(1))
    assert weights(train_heads(make_cache(name="other"), "mlp", **QUICK)) == weights(whole)


def test_a_failure_is_told_once_by_the_first_process(make_cache, capfd):
    with pytest.raises(FeatcacheError, match="not finite"):
        train_heads(make_cache(), "mlp", settings={"lr": 1e30}, device="cpu")
    assert capfd.readouterr().err == ""


def test_an_interruption_leaves_no_process():
    results = forking.in_processes(lambda job: multiprocessing.Event().wait(job), [0, 600, 600])
    assert next(results) == (0, False)
    with pytest.raises(KeyboardInterrupt):
        results.throw(KeyboardInterrupt)


def test_a_full_disk_is_told_once_and_the_stages_are_counted_once(make_cache, monkeypatch, capfd):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stage_store, "published", full)
    train_heads(make_cache(), "mlp", progress=(notes := Notes()), **QUICK)
    assert notes.last.startswith("Trained 6 stages and reused 0")
    assert (len(notes.warnings), capfd.readouterr().err) == (1, "")


def test_processes_end_with_their_parent():
    code = """
import os, time, torch
from featcache.heads.training.forking import in_processes
torch.set_num_threads(2)
for _ in in_processes(time.sleep, [0, 600, 600]):
    os.kill(os.getpid(), 9)"""
    # The pipe closes only when every process that inherited it has ended.
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120).returncode == -9
