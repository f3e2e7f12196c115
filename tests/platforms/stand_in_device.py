"""A pytest plugin that makes `auto` choose a device which is defined in Python, and whose tensors wrap CPU ones.

It refuses what a real device refuses: mixed devices, `.numpy()` and a CPU generator. Like Apple's MPS, it also has no
float64 and lacks some operators. Registering it changes torch for good, so it needs a process of its own.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from featcache import devices

aten = torch.ops.aten
LACKING = {
    *("_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_qr", "linalg_lstsq", "linalg_lu_solve", "linalg_matrix_exp"),
    *("cholesky_inverse", "cholesky_solve", "_cdist_backward", "_pdist_forward", "_embedding_bag", "_logcumsumexp"),
    *("_sample_dirichlet", "_standard_gamma", "binomial", "poisson", "index_reduce", "index_reduce_", "put_", "take"),
    *("kthvalue", "mode", "unique_dim", "grid_sampler_2d_backward", "special_ndtri", "vdot"),
}
"""The likely ones among the operators that have no MPS kernel in torch 2.8, the lowest release for a Mac."""
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
"""Operators that take their indices from the CPU too."""


class Backend(_DummyBackendModule):
    """The device draws from the CPU's generator."""

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("standin", Backend())
DEVICE = torch.device("standin:0")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("The stand-in device has no float64.")
        with torch.inference_mode(held.is_inference()):
            layout = held.shape, held.stride(), held.storage_offset()
            tensor = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, *args, **kwargs or {})


def refuse(operator, args, kwargs):
    name = operator.overloadpacket
    if name.__name__ in LACKING:
        raise NotImplementedError(f"The stand-in device lacks {operator}.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator} got a CPU generator for the stand-in device.")
    if name in (aten.copy_, aten._to_copy):
        return
    checked = (args[0], args[2:]) if name in INDEXING else (args, kwargs)
    if any(isinstance(value, torch.Tensor) and value.is_cpu and value.ndim for value in tree_leaves(checked)):
        raise RuntimeError(f"{operator} got tensors on both the CPU and the stand-in device.")


def run(operator, *args, **kwargs):
    """Run an operator on the CPU tensors that its arguments hold."""
    if torch.is_inference_mode_enabled() and (parts := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return parts  # in other modes, autograd has taken it apart already
    refuse(operator, args, kwargs)
    given = {}

    def unwrap(value):
        if isinstance(value, torch.Tensor):
            held = getattr(value, "held", value)
            given[id(held)] = value
            return held
        return devices.CPU if isinstance(value, torch.device) else value

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        if (same := given.get(id(value))) is None or not operator._schema.is_mutable:
            return OnDevice(value)
        if isinstance(same, OnDevice) and (same.shape, same.stride()) != (value.shape, value.stride()):
            with torch._C._DisableTorchDispatch():
                same.data = OnDevice(value)
        return same

    result = operator(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    return result if kwargs.get("device") == devices.CPU else tree_map(wrap, result)


# These reach the device without a tensor of ours to dispatch on: those that make one, and the copy in `torch.tensor`.
KERNELS = torch.library.Library("aten", "IMPL")
for maker in (aten.empty.memory_format, aten.empty_strided.default, aten.copy_.default):
    KERNELS.impl(maker, lambda *args, maker=maker, **kwargs: run(maker, *args, **kwargs), "PrivateUse1")
AUTOCAST = torch.library.Library("_", "IMPL")
AUTOCAST.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def choose_device(requested="auto", real=devices.choose_device):
    return (DEVICE, "standing in for a GPU") if requested in ("auto", str(DEVICE)) else real(requested)


devices.choose_device = choose_device
