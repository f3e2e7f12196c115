"""Communication between the processes that `torchrun` started. With a single process, nothing is communicated."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn

from featcache.ranks import Share


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Form the process group for the length of the context, unless there is one already or only one rank."""
    if Share.from_environment().ranks == 1 or dist.is_initialized():
        yield
        return
    own_gpu = device.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        # Between two passes the other ranks wait while the first encodes every row, which can take hours.
        dist.init_process_group("nccl" if own_gpu and dist.is_nccl_available() else "gloo", timeout=timedelta(days=1))
        try:
            yield
        finally:
            dist.destroy_process_group()


def summed(values: Tensor, share: Share) -> Tensor:
    """Sum `values` over the ranks, in place."""
    if share.ranks > 1:
        dist.all_reduce(values)
    return values


def follow_first(module: nn.Module, share: Share) -> None:
    """Copy the first rank's buffers to every other rank."""
    for buffer in module.buffers() if share.ranks > 1 else ():
        dist.broadcast(buffer, 0)


class SharedLoss:
    """A loss of `modules`, whose gradients DDP averages over the ranks."""

    def __init__(self, modules: nn.Module, loss: Callable[..., Tensor], share: Share) -> None:
        self.loss = loss
        self.kept_local: Callable[[], AbstractContextManager[None]] = nullcontext
        """In this context gradients accumulate locally.

        The next backward pass outside it averages them over the ranks.
        """
        if share.ranks > 1:
            holder = nn.ModuleList([modules])
            # Some models have weights that no loss reaches. DDP must look for them, and warns if it finds none.
            holder.unused = nn.Parameter(next(modules.parameters()).new_zeros(1))
            holder.forward = loss
            self.loss = parallel = nn.parallel.DistributedDataParallel(holder, find_unused_parameters=True)
            self.kept_local = parallel.no_sync
