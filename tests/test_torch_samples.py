"""PyTorch's own OpInfo and ModuleInfo samples, for everything that we replace."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import isonorm

from .support.inputs import each_dtype, with_gaps

NAMES = {f"nn.functional.{name}": name for name in isonorm.functional.__all__}
NAMES |= {"softmax": "softmax", "log_softmax": "log_softmax"}
OPS = [op for op in op_db if op.name in NAMES and "cudnn" not in op.variant_test_name]
MODULES = [info for info in module_db if info.module_cls.__name__ in isonorm.__all__]
each_stride = pytest.mark.parametrize("strided", [False, True], ids=["contiguous", "strided"])


def test_everything_has_samples():
    unknown_to_torch = {"moments", "causal_group_norm"}
    assert {NAMES[op.name] for op in OPS} == set(isonorm.functional.__all__) - unknown_to_torch
    replaced = {name for name in isonorm.__all__ if isinstance(getattr(torch.nn, name, None), type)}
    assert {info.module_cls.__name__ for info in MODULES} == replaced - {"SyncBatchNorm"}


def fresh(value, strided=False, dtype=None):
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().to(dtype or value.dtype, copy=True).contiguous()
    return (with_gaps(tensor) if strided and tensor.dim() else tensor).requires_grad_(
        value.requires_grad
    )


def outcome(function, args, kwargs, extra=()):
    """The output, then all gradients, then all other tensors, such as running statistics."""
    y = function(*args, **kwargs)
    tensors = [t for t in (*args, *kwargs.values(), *extra) if isinstance(t, torch.Tensor)]
    grad = torch.linspace(-1, 1, y.numel()).bfloat16().view(y.shape).to(y.dtype)
    leaves = [t for t in tensors if t.requires_grad]
    grads = torch.autograd.grad(y, leaves, grad, materialize_grads=True)
    return [y, *grads, *(t for t in tensors if not t.requires_grad)]


def assert_matches(ours, theirs, dtype):
    """Against torch in float64, to a few ulps of each tensor's largest value."""
    for got, wanted in zip(ours, theirs, strict=True):
        scale = max(1.0, wanted.nan_to_num().abs().max().item()) if wanted.numel() else 1.0
        tolerance = max(4 * torch.finfo(dtype).eps, 1e-9) * scale
        assert_close(got, wanted, rtol=0, atol=tolerance, check_dtype=False, equal_nan=True)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
@each_dtype
@each_stride
def test_op_info(op, dtype, strided):
    ours = getattr(isonorm.functional, NAMES[op.name])
    for sample in op.sample_inputs("cpu", dtype, requires_grad=True):

        def run(function, sample=sample, **options):
            args = [fresh(a, **options) for a in (sample.input, *sample.args)]
            return outcome(
                function, args, {k: fresh(v, **options) for k, v in sample.kwargs.items()}
            )

        if op.name.endswith("rms_norm") and sample.kwargs.get("eps") is None:
            sample.kwargs["eps"] = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        assert_matches(run(ours, strided=strided), run(op.op, dtype=torch.float64), dtype)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_op_info_errors(op):
    ours = getattr(isonorm.functional, NAMES[op.name])
    for case in op.error_inputs("cpu") if op.error_inputs_func else ():
        sample = case.sample_input
        if op.name.endswith("group_norm") and sample.input.numel() == 0:  # refused from torch 2.14
            assert ours(sample.input, *sample.args).shape == sample.input.shape
            continue
        with pytest.raises(case.error_type):
            ours(sample.input, *sample.args, **sample.kwargs)


def test_complex_normalize():
    (op,) = (op for op in OPS if op.name.endswith("normalize"))
    for sample in op.sample_inputs("cpu", torch.complex128, requires_grad=True):
        results = (
            outcome(f, [fresh(sample.input)], sample.kwargs)
            for f in (isonorm.functional.normalize, op.op)
        )
        assert_close(*results)


@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
@pytest.mark.parametrize("training", [True, False])
@each_stride
def test_module_info(info, training, strided, kernels):
    options = {"device": "cpu", "dtype": torch.float64, "requires_grad": True, "training": training}
    for sample in info.module_inputs_func(info, **options):
        built = sample.constructor_input
        theirs = info.module_cls(*built.args, **built.kwargs).double().train(training)
        ours = (
            getattr(isonorm, info.module_cls.__name__)(*built.args, **built.kwargs)
            .double()
            .train(training)
        )
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
        results = [
            outcome(
                layer,
                [fresh(a, gaps) for a in sample.forward_input.args],
                {},
                layer.state_dict(keep_vars=True).values(),
            )
            for layer, gaps in ((ours, strided), (theirs, False))
        ]
        assert_matches(*results, torch.float64)
