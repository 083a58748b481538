"""Every layer under torch.compile, torch.export and ONNX Runtime."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import isonorm
from isonorm import functional as F

from .support.inputs import laid_out
from .support.layers import KINDS, LAYERS, each_layer, finite, step


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Everything(nn.Module):
    """All layers side by side, on frames or volumes: one graph costs far less than twelve."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(spec.build() for spec in LAYERS)

    def forward(self, x, mask):
        outputs = []
        for spec, layer in zip(LAYERS, self.layers, strict=True):
            if spec.name in ("LayerNorm", "RMSNorm"):  # over 7 of the channels, for a free length
                wide = torch.cat([x, x[:, :3] * 2], 1)
                outputs.append(layer(wide.mT, mask).mT)
            else:
                extra = (None,) * (len(spec.shape) - 3)
                y = layer(x[:, :, *extra], mask[:, None, *extra])
                outputs.append(finite(y).flatten(2))
        return torch.cat(outputs, 1)


def batch(samples, frames, dtype=torch.long):
    lengths = torch.randint(2, frames + 1, (samples,))
    mask = isonorm.lengths_to_mask(lengths, frames)
    return torch.randn(samples, 4, frames).masked_fill(~mask[:, None], torch.nan), mask.to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_inductor_runs_the_kernels_and_never_recompiles(training, kernels):
    eager, model = Everything().train(training), Everything().train(training)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for index, shape in enumerate([(3, 9), (3, 9), (5, 33), (6, 18)]):
        x, mask = batch(*shape)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(step(model, x, mask, call=compiled), step(eager, x, mask))


@each_layer(KINDS[:3])
@pytest.mark.parametrize("form", [torch.tensor, list], ids=["tensor", "list"])
def test_new_lengths_do_not_recompile(spec, form, kernels):
    eager, layer = spec.build(), spec.build()
    compiled = torch.compile(
        lambda x, lengths: layer(x, lengths=lengths),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    for index, (frames, lengths) in enumerate([(9, [8, 5, 7]), (12, [2, 12, 6])]):
        x = laid_out(torch.randn(3, 4, frames), "last")
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = step(layer, x, form(lengths), call=compiled)
        assert_close(got, step(eager, x, call=lambda x, n=lengths: eager(x, lengths=n)))
        assert got[0].stride() == x.stride()


@pytest.mark.parametrize(
    "bad",
    [{"lengths": torch.tensor([3, 20_001])}, {"mask": torch.full((2, 20_000), 2)}],
    ids=["lengths", "mask"],
)
def test_compiled_layer_refuses_bad_values_and_keeps_its_state(bad):
    layer = isonorm.BatchNorm1d(4)
    with pytest.raises(RuntimeError, match="must"):
        torch.compile(layer, fullgraph=True)(torch.randn(2, 4, 20_000), **bad)
    assert_close(layer.state_dict(), nn.BatchNorm1d(4).state_dict(), rtol=0, atol=0)


@each_layer(KINDS)
def test_transforms_around_and_inside_compile_get_true_derivatives(spec):
    layer, (x, mask) = spec.build(dtype=torch.float64).eval(), spec.inputs(torch.float64)

    def loss(x):
        return finite(layer(x, mask)).sin().sum()

    def second(function):
        (first,) = torch.autograd.grad(
            function(leaf := x.clone().requires_grad_()), leaf, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), leaf)

    def tangent(x):
        return torch.func.jvp(loss, (x,), (x.cos(),))[1]

    assert_close(second(torch.compile(loss, backend="eager", fullgraph=True)), second(loss))
    assert_close(torch.compile(tangent, backend="aot_eager", fullgraph=True)(x), tangent(x))


@each_layer(KINDS)
def test_registered_ops_are_well_formed(spec):
    class Checked(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "isonorm":
                calls.append((op, [a.detach() if isinstance(a, torch.Tensor) else a for a in args]))
            return op(*args, **kwargs or {})

    calls, (x, mask) = [], spec.inputs()
    with Checked():
        step(spec.build(), laid_out(x, "last"), mask)
    assert len(calls) == 2
    for op, args in calls:
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(
    ("settings", "lengths", "reentrant"),
    [
        (dict(backend="aot_eager"), None, False),
        (dict(backend="aot_eager"), [9, 4, 6], True),
        (dict(backend="isonorm"), None, False),
        (dict(backend="isonorm", options={"backend": "aot_eager"}), None, True),
        pytest.param(dict(backend="inductor"), None, False, marks=pytest.mark.slow),
    ],
)
def test_an_eager_checkpoint_updates_compiled_layers_once(settings, lengths, reentrant):
    eager = nn.ModuleList([isonorm.BatchNorm1d(4), isonorm.BatchNorm1d(4, momentum=None)])
    eager.append(isonorm.InstanceNorm1d(4, track_running_stats=True))
    model, x = copy.deepcopy(eager), torch.randn(3, 4, 9, requires_grad=True)

    def run(layers, x):
        return sum(layer(x, lengths=lengths).sin() for layer in layers)

    compiled = torch.compile(run, fullgraph=True, **settings)
    for _ in range(2):
        checkpoint(compiled, model, x, use_reentrant=reentrant).sum().backward()
        compiled(model, x)  # the graph that backward has run, and perhaps compiled
        run(eager, x), run(eager, x)
        assert_close(model.state_dict(), eager.state_dict())


def test_compiled_autograd_over_an_eager_forward():
    model, (x, mask) = Everything(), batch(3, 9)
    x = x.requires_grad_()
    loss = model(x, mask).sin().sum()
    (wanted,) = torch.autograd.grad(loss, x, retain_graph=True)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_close(x.grad, wanted)


def test_compile_under_a_default_device():
    x = torch.randn(3, 4)
    with torch.device("cpu"):
        assert_close(torch.compile(F.normalize, backend="eager", fullgraph=True)(x), F.normalize(x))


FREE = {"x": {0: Dim.DYNAMIC, 2: Dim.DYNAMIC}, "mask": {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("strict", [pytest.param(True, marks=pytest.mark.slow), False])
def test_export_gives_plain_ops(training, strict):
    eager = Everything().train(training)
    program = torch.export.export(
        Everything().train(training), batch(3, 9), dynamic_shapes=FREE, strict=strict
    )
    assert "isonorm." not in program.graph_module.code
    inputs, exported = batch(5, 20), program.module()
    assert_close(exported(*inputs), eager(*inputs))
    for name, buffer in exported.named_buffers():
        assert_close(buffer, eager.get_buffer(name))


@pytest.mark.slow
def test_onnx_runtime_with_a_dynamic_mask(monkeypatch):
    monkeypatch.setitem(os.environ, "ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    model = Everything().eval()
    program = torch.onnx.export(model, batch(3, 9), dynamic_shapes=FREE, verbose=False)
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    x, mask = batch(5, 20)
    mask[1] = 0
    (y,) = session.run(None, {"x": x.numpy(), "mask": mask.numpy()})
    assert_close(torch.from_numpy(y), model(x, mask))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_records_the_reference():
    model = Everything().eval()
    traced, inputs = torch.jit.trace(model, batch(3, 9)), batch(3, 9)
    assert_close(traced(*inputs), model(*inputs))


@each_layer(KINDS[2:])
def test_a_batch_size_that_depends_on_the_data(spec):
    class Selecting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = spec.build()

        def forward(self, x, keep):
            return self.layer(x[keep])

    model, x, some = Selecting(), torch.randn(spec.shape), torch.tensor([True, False, True])
    exported = torch.export.export(model, (x, some)).module()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for keep in some, some & False:
        assert_close(exported(x, keep), model(x, keep))
        assert_close(step(model, x, keep, call=compiled), step(model, x, keep))


@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_symbolic_and_implicit_arguments():
    def function(x, groups):
        return F.softmax(F.group_norm(F.group_norm(x, groups), x.shape[1]))

    x, compiled = (
        torch.randn(3, 4, 6),
        torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager"),
    )
    assert_close(compiled(x, 2), function(x, 2))


@each_layer(KINDS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_script_names_the_way_out(spec):
    with pytest.raises(RuntimeError, match=r"isonorm\.revert"):
        torch.jit.script(nn.Sequential(spec.build()))
