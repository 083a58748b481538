"""A second device for a machine that has none, with real values from torch's CPU kernels.

Like CUDA, it refuses to mix devices, leaves junk in new memory, and cannot recover from an index
out of bounds. It counts the times that the host would wait for it, and can play Apple's MPS.
It has one stream and no graphs, and says nothing about speed.

Importing this makes it torch's accelerator for the rest of the process.
"""

import contextlib
import ctypes
import os
import subprocess
import tempfile
import traceback
import types
import zlib
from pathlib import Path
from unittest import mock

import filelock
import torch
from torch.utils import cpp_extension
from torch.utils._pytree import tree_leaves, tree_map_only

from isonorm._core import devices
from isonorm._padded.rules import varlen
from isonorm.distributed import _exchange

from ..support.inputs import fresh_plans

NAME = "standin"


def _built():
    source, libraries = Path(__file__).with_suffix(".cpp"), cpp_extension.library_paths()[0]
    version = zlib.crc32(source.read_bytes() + libraries.encode() + torch.__version__.encode())
    target = Path(tempfile.gettempdir(), f"isonorm-stand-in-{os.getuid()}-{version:x}.so")
    with filelock.FileLock(f"{target}.lock"):
        if not target.exists():
            command = ["c++", "-std=c++20", "-shared", "-fPIC", source, "-o", f"{target}.part"]
            command += [f"-I{path}" for path in cpp_extension.include_paths()]
            command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
            subprocess.run(command, check=True)
            os.replace(f"{target}.part", target)
    return ctypes.CDLL(str(target))


_library = _built()
failed_assertions = ctypes.c_int.in_dll(_library, "failed_assertions")
torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(
    NAME,
    types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: contextlib.nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Its kernels draw from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    ),
)


@contextlib.contextmanager
def counting_waits():
    """Yields a list, which gets the reason and the caller of each wait."""
    waits, slot = [], ctypes.c_void_p.in_dll(_library, "on_wait")

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def on_wait(reason):
        callers = [f for f in traceback.extract_stack()[:-1] if "/torch/" not in f.filename]
        waits.append(f"{reason.decode()} at {Path(callers[-1].filename).name}:{callers[-1].lineno}")

    slot.value = ctypes.cast(on_wait, ctypes.c_void_p).value
    try:
        yield waits
    finally:
        slot.value = None


@contextlib.contextmanager
def as_mps():
    """No float64, no assertions, and junk from a non-blocking copy of pageable memory."""
    flag = ctypes.c_bool.in_dll(_library, "is_mps")
    flag.value = True
    _exchange._kept.cache_clear()
    try:
        with mock.patch.object(devices, "_MPS", NAME), fresh_plans():
            yield
    finally:
        flag.value = False
        _exchange._kept.cache_clear()


@contextlib.contextmanager
def inside_kernel():
    """What the block copies is no wait."""
    _library.count_kernel(1)
    try:
        yield
    finally:
        _library.count_kernel(-1)


# The operators that torch expects of an accelerator, and has no CPU kernel for.
_operators = torch.library.Library("aten", "IMPL")


def _kernel(name):
    def register(function):
        def run(*args, **kwargs):
            with torch._C.DisableTorchFunction(), inside_kernel():
                if any(torch.is_tensor(x) and x.is_cpu and x.dim() for x in tree_leaves(args)):
                    raise RuntimeError(f"Expected all tensors to be on the same device in {name}")
                results = function(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs)
                return tree_map_only(torch.Tensor, lambda x: x.to(NAME), results)

        _operators.impl(name, run, "PrivateUse1")

    return register


for _key in "Conjugate", "Negative":  # the copy resolves them itself
    _operators.impl("_copy_from", torch.library.fallthrough_kernel, _key)
_kernel("convolution_overrideable")(torch.ops.aten.convolution)


@_kernel("convolution_backward_overrideable")
def _(grad, x, weight, *settings):
    return torch.ops.aten.convolution_backward(
        grad, x, weight, [grad.shape[1]], *settings[:-1], [True] * 3
    )


def _autocast(operator, is_narrow):
    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

    def run(*args, **kwargs):
        dtype = torch.get_autocast_dtype(NAME) if is_narrow else torch.float32

        def cast(x):
            return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

        with torch._C._ExcludeDispatchKeyGuard(key), torch._C.DisableTorchFunction():
            return operator(*tree_map_only(torch.Tensor, cast, args), **kwargs)

    _operators.impl(operator, run, "AutocastPrivateUse1")


_all_others = torch.library.Library("_", "IMPL")
_all_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in "linear", "matmul", "conv1d", "conv2d", "scaled_dot_product_attention":
    _autocast(getattr(torch.ops.aten, _name).default, is_narrow=True)
for _name in "layer_norm", "group_norm":
    _autocast(getattr(torch.ops.aten, _name).default, is_narrow=False)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(inputs, input_bias) + _biased(hidden, hidden_bias)).chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, inputs


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    ours, theirs = _biased(inputs, input_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    reset, keep = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    return torch.lerp((ours[2] + reset * theirs[2]).tanh(), state, keep), inputs


for _key in "AutogradPrivateUse1", "PrivateUse1":
    _operators.impl("_thnn_fused_lstm_cell", _lstm_cell, _key)
    _operators.impl("_thnn_fused_gru_cell", _gru_cell, _key)


def _weights(q, k, q_offsets, k_offsets, is_causal, scale):
    """FlashAttention's, for (total, heads, D) operands. It aligns a causal mask at the ends."""
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert q_offsets.dtype == k_offsets.dtype == torch.int32
    pairs = zip(q_offsets.diff().tolist(), k_offsets.diff().tolist(), strict=True)
    seen = torch.block_diag(*[torch.ones(n, m).tril(m - n if is_causal else m) for n, m in pairs])
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * scale
    return scores.masked_fill(seen == 0, -torch.inf).softmax(-1)


def _kept(weights, dropout, seed):
    generator = torch.Generator().manual_seed(int(seed[0]))
    return (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout)


@_kernel("_flash_attention_forward")
def _(q, k, v, q_offsets, k_offsets, q_most, k_most, dropout, is_causal, debug, scale=None, **_):
    assert (q_most, k_most) == (q_offsets.diff().max(), k_offsets.diff().max())
    weights = _weights(q, k, q_offsets, k_offsets, is_causal, scale or q.shape[-1] ** -0.5)
    seed = torch.randint(2**31, [2])
    weights = weights * _kept(weights, dropout, seed)
    out = torch.einsum("hqk,khd->qhd", weights, v.float()).to(q.dtype).contiguous()
    return out, torch.zeros(2), seed, torch.zeros(2), torch.zeros(2)


@_kernel("_flash_attention_backward")
def _(grad, q, k, v, out, lse, q_offsets, k_offsets, *settings, scale=None, **_):
    scale, is_causal = scale or q.shape[-1] ** -0.5, settings[3]
    weights = _weights(q, k, q_offsets, k_offsets, is_causal, scale)
    kept = _kept(weights, settings[2], settings[4])
    dots = torch.einsum("qhd,khd->hqk", grad.float(), v.float()) * kept
    scores = weights * (dots - (weights * dots).sum(-1, keepdim=True)) * scale
    grads = (
        torch.einsum("hqk,khd->qhd", scores, k.float()),
        torch.einsum("hqk,qhd->khd", scores, q.float()),
        torch.einsum("hqk,qhd->khd", weights * kept, grad.float()),
    )
    return tuple(x.to(q.dtype).contiguous() for x in grads)


varlen.has_flash_attention = lambda device: device.type == NAME
