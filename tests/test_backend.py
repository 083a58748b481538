"""`torch.compile(backend="isonorm")` gives what eager torch gives, with fewer calls."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import isonorm
from isonorm._graph.backend import compile_graph
from isonorm._graph.call import fused_norm

from .support.foreign import (
    IMAGES,
    NORMS,
    ROWS,
    WIDTH,
    Written,
    assert_alike,
    channels_first,
    layouts,
    llama,
    observe,
    overwriting,
    rms,
    without_compiling,  # noqa: F401
)

STEPS = "residual", "return_residual", "scale", "shift", "gate"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def fused_calls(module):
    """Each as its function's name and its steps."""
    graphs = [m.graph for m in module.modules() if isinstance(m, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes if node.target is fused_norm):
        steps = [step for step in STEPS if step in node.kwargs]
        yield " ".join([node.args[0], *steps, str(node.kwargs.get("activation", ""))]).strip()


def check(model, *shapes, inputs=3, tolerance=1e-5, **options):
    """Compare steps of the compiled and the eager model, and return the fused calls."""
    calls, twin = [], copy.deepcopy(model)

    def backend(module, example_inputs):
        run = compile_graph(module, example_inputs)
        calls.extend(fused_calls(module))
        return run

    compiled = torch.compile(twin, backend=backend, fullgraph=True, **options)
    for shape in shapes:
        tensors = [torch.randn(shape) for _ in range(inputs)]
        found, wanted = observe(compiled, twin, tensors), observe(model, model, tensors)
        assert_alike(found, wanted, tolerance)
    return calls


def block(formula, library=nn):
    model = Written(formula)
    model.bn, model.other = library.BatchNorm2d(WIDTH), library.BatchNorm2d(WIDTH)
    model.gn, model.ln = library.GroupNorm(2, WIDTH), library.LayerNorm(IMAGES[-1])
    model.tracked = library.InstanceNorm2d(WIDTH, affine=True, track_running_stats=True)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def resnet(m, x, y, z):
    out = m.bn(x)
    out += m.other(y)
    return out.relu_()


def film(m, x, y, z):
    scale, shift = y.mean((2, 3), keepdim=True), z.mean((2, 3), keepdim=True)
    return F.silu(m.gn(x) * (1 + scale) + shift)


def pre_norm(m, x, y, z):
    x = x + y
    return x + m.ln(x).sin()


def second_use(m, x, y, z):
    out = m.bn(x)
    return out.relu(), out


def view_sees_the_write(m, x, y, z):
    out = m.gn(x)
    view = out[0]
    return out.relu_(), view


def writes_to_the_skip(m, x, y, z):
    y += m.gn(x)
    return y.relu()


def shift_changes_later(m, x, y, z):
    y = y * 2
    out = m.gn(x) + y
    y.mul_(3)
    return out.relu(), y


def sum_in_place(m, x, y, z):
    x += y
    return m.ln(x)


def term_changes_later(m, x, y, z):
    x = x * 2
    total = x + y
    x.mul_(3)
    return m.ln(total), x


def statistics_are_read(m, x, y, z):
    out = m.bn(x)
    seen = m.bn.running_mean.clone()
    return out.relu(), seen * y.sum()


def no_grad_between(m, x, y, z):
    out = m.gn(x)
    with torch.no_grad():
        out = out.relu()
    return out * y


def only_looks_in_place(m, x, y, z):
    total = 1
    total += x
    return m.gn(x).relu(), total


def checkpointed(m, x, y, z):
    return checkpoint(lambda x: F.gelu(m.gn(x)), x, use_reentrant=False)


FUSED = {
    "relu6": (lambda m, x, y, z: nn.ReLU6(True)(m.bn(x)), ["batch_norm relu6"]),
    "resnet": (resnet, ["batch_norm", "batch_norm shift relu"]),
    "film": (film, ["group_norm scale shift silu"]),
    "post-norm": (lambda m, x, y, z: m.ln(x + y), ["layer_norm residual"]),
    "pre-norm": (pre_norm, ["layer_norm residual return_residual"]),
    "gate": (lambda m, x, y, z: m.ln(x) * y.sigmoid(), ["layer_norm gate sigmoid"]),
    "instance": (lambda m, x, y, z: m.tracked(x).tanh(), ["instance_norm tanh"]),
    "checkpointed": (checkpointed, ["group_norm gelu"]),
}
HAZARDS = {
    "second use": (second_use, ["batch_norm"]),
    "view sees the write": (view_sees_the_write, ["group_norm"]),
    "writes to the skip": (writes_to_the_skip, ["group_norm"]),
    "shift changes later": (shift_changes_later, ["group_norm"]),
    "sum in place": (sum_in_place, ["layer_norm"]),
    "term changes later": (term_changes_later, ["layer_norm"]),
    "statistics are read": (statistics_are_read, ["batch_norm relu"]),
    "no_grad between": (no_grad_between, ["group_norm"]),
    "only looks in place": (only_looks_in_place, ["group_norm relu"]),
    "alpha": (lambda m, x, y, z: torch.add(m.gn(x), y, alpha=2), ["group_norm"]),
    "broadcasts the norm": (lambda m, x, y, z: m.gn(x[:1]) + y, ["group_norm"]),
    "same tensor twice": (lambda m, x, y, z: (out := m.gn(x)) * out, ["group_norm"]),
    "viewed": (lambda m, x, y, z: m.ln(x.transpose(1, 2)).view(-1), ["layer_norm"]),
}


@pytest.mark.parametrize("name", FUSED | HAZARDS)
def test_torchs_norms_take_the_steps_that_are_safe(name):
    formula, wanted = (FUSED | HAZARDS)[name]
    assert sorted(check(block(formula), IMAGES, IMAGES)) == wanted


@pytest.mark.parametrize(
    "name", [n if n == "resnet" else pytest.param(n, marks=pytest.mark.slow) for n in FUSED]
)
@pytest.mark.parametrize("training", [True, False])
def test_our_norms_take_them_too(name, training):
    formula, wanted = FUSED[name]
    if name == "instance" and not training:
        wanted = ["batch_norm tanh"]  # with running statistics, the two are one
    assert sorted(check(block(formula, isonorm).train(training), IMAGES, IMAGES)) == wanted


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [
        (lambda m, x: torch.layer_norm(x, (6,), m.ln.weight, None, 0.1, False), "layer_norm"),
        (lambda m, x: torch.layer_norm(x, (6,), eps=0.1, cudnn_enable=False), "layer_norm"),
        (lambda m, x: torch.group_norm(x, 2, m.gn.weight, m.gn.bias, 0.1, False), "group_norm"),
        (lambda m, x: F.rms_norm(input=x, normalized_shape=(6,)), "rms_norm"),
        (lambda m, x: F.instance_norm(x, eps=0.1, use_input_stats=True), "instance_norm"),
        (lambda m, x: F.batch_norm(x, None, None, training=True), "batch_norm"),
    ],
)
def test_torchs_functions_are_read_however_their_arguments_are_passed(formula, wanted):
    assert check(block(formula), IMAGES, inputs=1) == [wanted]


def test_our_calls_keep_their_own_steps_and_their_masks():
    def formula(m, x, y, z):
        out, stream = m.ln(x, residual=y, return_residual=True)
        return m.gn(out, shift=z).relu(), m.gn(stream, lengths=[(4, 6), (2, 3), (1, 6)]).sigmoid()

    wanted = ["layer_norm residual return_residual", "group_norm shift relu"]
    assert check(block(formula, isonorm), IMAGES) == wanted


@pytest.mark.parametrize(
    "name", [n if n == "gemma" else pytest.param(n, marks=pytest.mark.slow) for n in NORMS]
)
def test_it_finds_what_convert_finds(name):
    build, shape, words, inputs = NORMS[name]
    (call,) = check(build(), shape, inputs=inputs)
    assert call.split()[0] in words


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x, y: (h := x + y, m.ln(h)),
        lambda m, x, y: ((h := x + y).view(IMAGES), m.ln(h)),
        lambda m, x, y: (wide := x.double(), rms(m, wide)),
    ],
    ids=["sum", "view of the sum", "cast"],
)
def test_a_returned_intermediate_gets_its_whole_gradient(formula):
    model, grads = block(formula), []
    inputs = [torch.randn(IMAGES, requires_grad=True) for _ in range(2)]
    for run in torch.compile(model, backend="isonorm", fullgraph=True), model:
        h, y = run(*inputs)
        grads.append(torch.autograd.grad((y * h).sum(), h if h._base is None else h._base))
    assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["bn", "tracked"])
def test_a_momentum_that_is_a_tensor(name):
    model = block(lambda m, x, y, z: getattr(m, name)(x).relu())
    getattr(model, name).momentum = torch.tensor(0.3, dtype=torch.float64)
    check(model, IMAGES)


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x, y: (m.bn(x * 2) + y).relu(),
        lambda m, x, y: m.gn(x * 2) + y[:, :, :1],
        lambda m, x, y: channels_first(m, x),
    ],
    ids=["skip", "broadcast shift", "written out"],
)
def test_the_caller_may_overwrite_an_input_that_eager_does_not_save(formula):
    model, inputs = block(formula), [torch.randn(IMAGES) for _ in range(2)]
    compiled = torch.compile(twin := copy.deepcopy(model), backend="isonorm", fullgraph=True)
    assert_alike(overwriting(compiled, twin, inputs), overwriting(model, model, inputs))


@pytest.mark.parametrize("name", ["bn", "gn", "ln", "tracked", "rms"])
@pytest.mark.parametrize("step", [17, pytest.param(1, marks=pytest.mark.slow)])
def test_the_output_has_eagers_strides_for_any_input(name, step):
    model = block(lambda m, x: F.rms_norm(x, (6,)) if name == "rms" else getattr(m, name)(x))
    for x in list(layouts(IMAGES))[::-step]:
        torch.compiler.reset()
        found = torch.compile(model, backend="isonorm", fullgraph=True)(x)
        assert found.stride() == model(x).stride()


@pytest.mark.slow
def test_a_padded_batch_keeps_its_padding():
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.GroupNorm(2, 4), nn.Sigmoid(), nn.Conv1d(4, 2, 3))
    clips = [torch.randn(3, 9), torch.randn(3, 6)]
    found = torch.compile(model, backend="isonorm")(isonorm.pad(clips, dim=1)).unpad()
    torch.testing.assert_close(list(found), [model(clip[None])[0] for clip in clips])


def test_one_graph_serves_every_length():
    model = Written(lambda m, x, y, z: llama(m, x + y) * F.silu(z))
    calls = check(model, ROWS, (4, 11, WIDTH), dynamic=True)
    assert calls == ["rms_norm residual gate silu"]


@pytest.mark.slow
def test_under_autocast():
    def formula(m, x, y, z):
        with torch.autocast("cpu"):
            x = F.conv2d(x, torch.eye(WIDTH)[:, :, None, None])
            return m.bn(x).sigmoid(), m.gn(x) + y, m.ln(x + z)

    assert len(check(block(formula), IMAGES, tolerance=2**-6)) == 3


@pytest.mark.parametrize(
    "then", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_by_name_and_before_another_backend(then, dynamic):
    model = block(lambda m, x, y, z: F.leaky_relu(m.gn(resnet(m, x, y, z)), 0.3))
    twin, inputs = copy.deepcopy(model), [torch.randn(IMAGES) for _ in range(3)]
    options = then and {"backend": then}
    compiled = torch.compile(twin, backend="isonorm", options=options, dynamic=dynamic)
    assert_alike(observe(compiled, twin, inputs), observe(model, model, inputs))
    with torch.profiler.profile() as profile:
        observe(compiled, twin, inputs)
    names = [event.name for event in profile.events()]
    assert names.count("isonorm::forward" if then else "_Norm") == 3
    assert not {"aten::native_batch_norm", "aten::native_group_norm", "aten::relu_"} & set(names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(mode="max-autotune"), "no mode"),
        (dict(options={"max_autotune": True}), "no option but"),
        (dict(options={"backend": "isonorm"}), "must be another"),
        (dict(options={"backend": "inducter"}), "got 'inducter'"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(Exception, match=message):
        torch.compile(nn.LayerNorm(4), backend="isonorm", **arguments)(torch.ones(4))


# Each takes the model and two earlier values.
STATEMENTS = [
    *(lambda m, a, b: m.bn(a), lambda m, a, b: m.gn(a), lambda m, a, b: m.ln(a)),
    *(lambda m, a, b: rms(m, a), lambda m, a, b: rms(m, a, 1) * m.weight[:, None, None]),
    *(lambda m, a, b: a + b, lambda m, a, b: a * b, lambda m, a, b: a + b[:, :, :1, :1]),
    *(lambda m, a, b: F.silu(a), lambda m, a, b: a * b.sigmoid(), lambda m, a, b: F.gelu(a)),
    *(lambda m, a, b: a.add_(b), lambda m, a, b: a.mul_(0.5), lambda m, a, b: F.silu(a, True)),
    *(lambda m, a, b: a.view(IMAGES), lambda m, a, b: a.double(), lambda m, a, b: a.detach()),
    lambda m, a, b: (a[0].add_(1), b)[1],
]


def random_program(seed):
    draw = random.Random(seed)

    def earlier(count):
        return count - 1 if draw.random() < 0.6 else draw.randrange(count)

    lines = [(draw.choice(STATEMENTS), earlier(n), draw.randrange(n)) for n in range(3, 11)]
    returned = [*draw.sample(range(3, 10), 2), 10, 0]

    def formula(m, *inputs):
        values = list(inputs)
        for statement, first, second in lines:
            values.append(statement(m, values[first], values[second]))
        return tuple(values[index] for index in returned)

    return formula


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 150))]
)
def test_random_programs_with_aliases_and_writes(seed):
    model = block(random_program(seed)).double()
    twin, inputs = copy.deepcopy(model), [torch.randn(IMAGES).double() for _ in range(3)]
    compiled = torch.compile(twin, backend="isonorm", fullgraph=True)
    try:
        wanted = observe(copy_of := copy.deepcopy(model), copy_of, inputs)
    except RuntimeError:  # it overwrites what backward needs, so only its forward can be compared
        copies = [[x.clone() for x in inputs] for _ in range(2)]
        with torch.no_grad():
            found, wanted = (
                {"all": [*run(*xs), *xs, *run.buffers()]}
                for run, xs in zip((compiled, model), copies, strict=True)
            )
    else:
        found = observe(compiled, twin, inputs)
    assert_alike(found, wanted, 1e-9)


@pytest.mark.parametrize(
    "after",
    [torch.add, lambda y, z: y.relu(), lambda y, z: y * F.silu(z)],
    ids=["add", "relu", "gate"],
)
def test_no_step_moves_inside_a_gate(after):
    model = block(lambda m, x, y, z: after(m.ln(x, gate=y), z), isonorm)
    assert check(model, IMAGES) == ["layer_norm gate"]
