"""Which calls reach the kernels."""

import threading

import pytest
import torch
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

import isonorm
from isonorm import functional as F

from .support.layers import each_layer, step


def ran_in_torch(function):
    """The reference selects and sums with torch's own ops, and a kernel call has neither."""
    with profile() as profiler:
        function()
    return any(event.name in ("aten::where", "aten::sum") for event in profiler.events())


@each_layer()
@pytest.mark.parametrize("training", [True, False])
def test_forward_and_backward_run_on_the_kernels_by_default(spec, training):
    layer, inputs = spec.build().train(training), spec.inputs()
    assert not ran_in_torch(lambda: step(layer, *inputs))
    with isonorm.use_backend("reference"):
        assert ran_in_torch(lambda: step(layer, *inputs))


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: F.group_norm(x.to("meta"), 1), "on meta"),
        (lambda x: F.softmax(x.as_subclass(Subclass), 1), "Subclass"),
        (lambda x: torch.vmap(F.normalize)(x), "torch.func"),
        (lambda x: F.normalize(x, p=1), "p=1"),
    ],
)
def test_named_kernels_refuse_what_the_reference_would_serve(call, reason):
    x = torch.randn(2, 4, 3)
    assert call(x).shape == x.shape
    with isonorm.use_backend("cpu"), pytest.raises(RuntimeError, match=f"cannot serve.*{reason}"):
        call(x)


def test_the_choice_nests_and_belongs_to_its_thread():
    def call():
        return F.normalize(torch.ones(2, 2), p=1)

    results = []
    with isonorm.use_backend("cpu"):
        with isonorm.use_backend("reference"):
            call()
        thread = threading.Thread(target=lambda: results.append(call()))
        thread.start()
        thread.join()
        with pytest.raises(RuntimeError):
            call()
    assert torch.equal(results[0], call())


@each_layer()
def test_a_dispatch_mode_sees_the_kernels_as_ops(spec, kernels):
    inputs = spec.inputs()
    with FlopCounterMode(display=False):  # its module hooks refuse autograd.grad
        watched = step(layer := spec.build(), *inputs, call=layer.forward)
    torch.testing.assert_close(watched, step(spec.build(), *inputs))
