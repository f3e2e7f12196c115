"""One rank of a test: the command line under torchrun's variables. `JOB` is given by whoever runs this file."""

import itertools
import os
import pkgutil

import torch
from safetensors.torch import save_file

from featcache.cli import app
from featcache.heads.finetuning.trainer import LiveTrainer
from featcache.store import writer

job = globals()["JOB"]
os.environ.update(job["environment"])
torch.set_num_threads(1)
writer.PUBLISH_SECONDS = 0

if job["dies_in"]:
    owner, _, method = job["dies_in"].rpartition(".")
    works, calls = getattr(pkgutil.resolve_name(owner), method), itertools.count()
    setattr(pkgutil.resolve_name(owner), method, lambda *args: os._exit(9) if next(calls) else works(*args))

if job["gradients"]:
    passes = LiveTrainer._backward_passes

    def watched(trainer, steps, epoch):
        for loss in passes(trainer, steps, epoch):
            if not job["gradients"].exists():
                weights = enumerate(trainer.optimizer.parameters)
                save_file({str(number): weight.grad.contiguous() for number, weight in weights}, job["gradients"])
            yield loss

    LiveTrainer._backward_passes = watched

app(job["arguments"], standalone_mode=False)
