"""convert on other libraries' layers, and survey."""

import copy
import pickle
import random
import sys
import types
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import isonorm

from .support.foreign import (
    IMAGES,
    IMPOSTORS,
    NORMS,
    ROWS,
    WIDTH,
    BatchNormAct,
    Written,
    assert_alike,
    kernel_calls,
    layouts,
    llama,
    observe,
    overwriting,
    rms,
    without_compiling,  # noqa: F401
)

pytestmark = pytest.mark.filterwarnings("error:isonorm")
each_norm = pytest.mark.parametrize("case", NORMS.values(), ids=NORMS)


class HomeMadeNorm(Written):
    """Its name gets it into the report, even if its trace stops before any statistic."""


def pair(layer):
    return isonorm.convert(copy.deepcopy(layer)), layer


def assert_same_step(ours, theirs, *inputs):
    found, wanted = observe(ours, ours, inputs), observe(theirs, theirs, inputs)
    assert_alike(found, wanted)
    assert [y.stride() for y in found["outputs"]] == [y.stride() for y in wanted["outputs"]]


@each_norm
def test_a_norm_is_recognized_and_gives_the_same(case):
    ours, theirs = pair(case.build())
    assert isonorm.survey(theirs).converted == {"": case.words}
    assert isinstance(ours, type(theirs))
    assert vars(ours).keys() == vars(theirs).keys()
    inputs = [torch.randn(case.shape) * 0.2 + 0.1 for _ in range(case.inputs)]
    for training in True, False:
        assert_same_step(ours.train(training), theirs.train(training), *inputs)
        assert kernel_calls(copy.deepcopy(ours), *inputs) == 1
    assert type(isonorm.revert(ours)) is type(theirs)


@each_norm
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_the_dtype_and_the_layout_of_the_output_stay(case, weights):
    ours, theirs = pair(case.build().to(weights))
    inputs = [torch.randn(case.shape[::-1]).bfloat16() for _ in range(case.inputs)]
    inputs = [x.permute(*reversed(range(x.dim()))) for x in inputs]
    with isonorm.use_backend("reference"):
        found, wanted = (torch.atleast_1d(layer(*inputs)) for layer in (ours, theirs))
    assert_close(found, wanted, rtol=2**-5, atol=2**-5, check_stride=True)


@pytest.mark.parametrize(("formula", "reason"), IMPOSTORS.values(), ids=IMPOSTORS)
def test_a_layer_that_does_anything_else_is_left_undisturbed(formula, reason):
    model = nn.Sequential(HomeMadeNorm(formula))
    model[0].register_forward_pre_hook(lambda *_: pytest.fail("the layer was called"))
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    attributes, python_state = dict(vars(model[0])), random.getstate()
    assert reason in isonorm.survey(model).left["0"]
    with pytest.warns(UserWarning, match=r"class: 0 \(HomeMadeNorm\)\.$"):
        isonorm.convert(model)
    assert type(model[0]) is HomeMadeNorm
    assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert (vars(model[0]), random.getstate()) == (attributes, python_state)


def test_only_norm_like_layers_are_reported():
    scaled, clamped = Written(lambda m, x: x * m.weight), Written(IMPOSTORS["clamps far out"][0])
    block = Written(lambda m, x: m.inner(x).relu())
    block.inner = Written(rms)
    report = isonorm.survey(nn.Sequential(scaled, nn.Linear(2, 2), clamped, block, nn.GELU()))
    assert (list(report.converted), list(report.left)) == (["3.inner"], ["2"])
    assert str(report).splitlines()[-2].split() == ["3.inner", "Written", "rms_norm"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_unusual_modules_and_attributes_are_no_obstacle():
    layer = Written(llama)
    layer.settings, layer.history = {"a": {"b": {"c": {object(): 1}}}}, list(range(100))
    others = [torch.jit.script(nn.LayerNorm(4)), nn.LSTM(2, 2), nn.Module(), isonorm.L2Norm()]
    others.append(torch.fx.symbolic_trace(nn.Sequential(nn.ReLU())))
    report = isonorm.survey(nn.ModuleList([layer, *others]))
    assert (report.converted, report.left) == ({"0": "rms_norm"}, {})


def test_a_layer_with_a_matrix_is_not_tried():
    """Inputs as wide as its weight would take minutes to draw."""
    layer = Written(lambda m, x: pytest.fail("it was traced"))
    layer.weight = nn.Parameter(torch.empty(768, 2304))
    assert str(isonorm.survey(layer)).endswith("0 converted, 0 left")


def test_an_object_that_could_change_is_not_trusted():
    layer = HomeMadeNorm(lambda m, x: rms(m.config, x))
    layer.config = types.SimpleNamespace(eps=1e-5)
    assert "SimpleNamespace" in isonorm.survey(layer).left[""]
    layer.formula = llama
    assert isonorm.survey(layer).converted == {"": "rms_norm"}


BRANCHES = {
    "length": lambda m, x: llama(m, x) * (2 if x.shape[1] > 20 else 1),
    "elements": lambda m, x: llama(m, x) * (2 if x.numel() > 600 else 1),
    "flattened": lambda m, x: llama(m, x) * (2 if len(x.flatten(0, -2)) > 80 else 1),
    "rank": lambda m, x: llama(m, x) * (2 if x.dim() == 2 else 1),
    "dtype": lambda m, x: llama(m, x) * (2 if x.dtype == torch.float64 else 1),
    "gradients": lambda m, x: llama(m, x) * (1 if torch.is_grad_enabled() else 2),
    "autocast": lambda m, x: llama(m, x) * (2 if torch.is_autocast_enabled("cpu") else 1),
}


@pytest.mark.parametrize("formula", BRANCHES.values(), ids=BRANCHES)
@pytest.mark.filterwarnings("ignore:isonorm.convert")
def test_a_branch_that_convert_did_not_take_is_still_taken(formula):
    ours, theirs = pair(Written(formula))
    rows = torch.randn(3, 30, WIDTH)
    assert kernel_calls(ours, rows[:, :5]) == 1
    for x in rows[:, :5], rows, rows[0], rows.double(), rows[:0]:
        for context in torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu"):
            with context:
                assert_close(ours(x), theirs(x), rtol=1e-5, atol=1e-5)


def test_later_changes_to_the_layer_take_effect():
    ours, theirs = pair(BatchNormAct())
    changes = [
        lambda m: setattr(m, "eps", 0.5),
        lambda m: setattr(m, "momentum", None),
        lambda m: setattr(m, "momentum", 0.5),
        lambda m: setattr(m, "act", nn.Tanh()),
        lambda m: setattr(m, "weight", nn.Parameter(torch.arange(8.0))),
        lambda m: m.bias.requires_grad_(False),
        lambda m: m.act.register_forward_hook(lambda _, args, y: y + args[0]),
    ]
    for change in changes:
        change(ours), change(theirs)
        assert_same_step(ours, theirs, torch.randn(IMAGES))


def test_variables_outside_the_layer_are_followed():
    log, doubles = [], False

    class Switched(Written):
        def forward(self, x):
            return llama(self, x) * (2 if doubles else 1)

    class Logged(Written):
        def forward(self, x):
            log.append("called")
            return llama(self, x)

    assert "outside itself" in isonorm.survey(Logged(None)).left[""]
    layer, x = isonorm.convert(Switched(None)), torch.randn(ROWS)
    once, doubles = layer(x), True
    assert_close(layer(x), 2 * once)


class Settings:
    eps = 1e-6

    @property
    def doubled(self):
        return 2 * self.eps


EPS, CONFIG, TABLE = 1e-6, Settings(), {"norm": [1e-6]}
MODULE = types.ModuleType("norm_settings")
MODULE.eps, MODULE.inner = 1e-6, types.SimpleNamespace(eps=1e-6)


def global_eps():
    return EPS


def imported_eps():
    from norm_settings import eps

    return eps


def set_default_dtype(patch):
    torch.set_default_dtype(torch.float64)


# How a forward gets its eps, and how that changes.
SETTINGS = {
    "helper": (lambda: global_eps(), lambda p: p.setitem(globals(), "EPS", 1.0)),
    "object": (lambda: CONFIG.eps, lambda p: p.setitem(vars(CONFIG), "eps", 1.0)),
    "property": (lambda: CONFIG.doubled, lambda p: p.setattr(Settings, "eps", 1.0)),
    "module": (lambda: MODULE.inner.eps, lambda p: p.setattr(MODULE.inner, "eps", 1.0)),
    "import": (imported_eps, lambda p: p.setattr(MODULE, "eps", 1.0)),
    "container": (lambda: TABLE["norm"][0], lambda p: p.setitem(TABLE, "norm", [1.0])),
    "new key": (lambda: TABLE.get("eps", 1e-6), lambda p: p.setitem(TABLE, "eps", 1.0)),
    "computed name": (
        lambda: getattr(CONFIG, "NEW".lower(), 1e-6),
        lambda p: p.setitem(vars(CONFIG), "new", 1.0),
    ),
    "torch.backends": (
        lambda: 1.0 if torch.backends.cudnn.deterministic else 1e-6,
        lambda p: p.setattr(torch.backends.cudnn, "deterministic", True),
    ),
    "default dtype": (
        lambda: torch.finfo(torch.get_default_dtype()).eps ** 0.1,
        set_default_dtype,
    ),
}


@pytest.mark.parametrize(("read", "change"), SETTINGS.values(), ids=SETTINGS)
def test_a_global_setting_is_followed_however_it_is_read(read, change, monkeypatch):
    monkeypatch.setitem(sys.modules, "norm_settings", MODULE)
    ours, theirs = pair(Written(lambda m, x: rms(types.SimpleNamespace(eps=read()), x)))
    before = ours(x := torch.randn(ROWS))
    assert kernel_calls(ours, x) == 1
    frozen = torch.backends.flags_frozen()  # torch's own test helpers freeze them on import
    thawed = getattr(torch.backends, "__allow_nonbracketed_mutation") if frozen else nullcontext
    try:
        with thawed():
            change(monkeypatch)
        assert_close(ours(x), theirs(x))
        assert not torch.allclose(ours(x), before)
    finally:
        torch.set_default_dtype(torch.float32)
        with thawed():
            monkeypatch.undo()


def test_a_setting_that_keeps_changing_or_belongs_to_a_thread(monkeypatch):
    def formula(m, x):
        return rms(CONFIG, -x if torch.is_inference_mode_enabled() else x)

    (ours, theirs), x = pair(Written(formula)), torch.randn(ROWS)
    with torch.inference_mode():
        assert_close(ours(x), theirs(x))
    for eps in range(12):
        monkeypatch.setattr(Settings, "eps", eps)
        assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.bfloat16) for name in ("llama", "gemma", "stream")),
        *((name, torch.float32) for name in ("in place", "channels first", "frozen")),
    ],
)
def test_the_caller_may_overwrite_an_input_that_the_original_does_not_save(name, dtype):
    case = NORMS[name]
    ours, theirs = pair(case.build().to(dtype))
    inputs = [torch.randn(case.shape, dtype=dtype) for _ in range(case.inputs)]
    with isonorm.use_backend("fallback"):
        found, wanted = (overwriting(layer, layer, inputs) for layer in (ours, theirs))
        assert kernel_calls(ours, *(x.requires_grad_() for x in inputs)) == 1
    assert_alike(found, wanted, 1e-5 if dtype == torch.float32 else 2**-5)


def test_an_input_that_the_original_saves_is_not_copied():
    x, saved = torch.randn(ROWS, requires_grad=True), []
    layer = isonorm.convert(Written(llama))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        layer(x)
    assert {x.data_ptr(), layer.weight.data_ptr()} <= set(saved)


def test_a_returned_sum_gets_its_whole_gradient():
    inputs, grads = [torch.randn(ROWS, requires_grad=True) for _ in range(2)], []
    for layer in pair(NORMS["stream"].build()):
        y, total = layer(*inputs)
        grads.append(torch.autograd.grad((y * total).sum(), total))
    assert_close(*grads)


@pytest.mark.parametrize(
    "name", [n if n == "1 + weight" else pytest.param(n, marks=pytest.mark.slow) for n in NORMS]
)
def test_the_output_has_the_originals_strides_for_any_input(name):
    case = NORMS[name]
    ours, theirs = pair(case.build())
    inputs = list(layouts(case.shape))
    for x, other in [
        *zip(inputs, inputs, strict=True),
        *zip(inputs[:4], inputs[::-1], strict=False),
    ]:
        arguments = (x, other)[: case.inputs]
        assert_close(ours(*arguments), theirs(*arguments), check_stride=True, rtol=1e-4, atol=1e-4)


def test_a_channels_last_input_without_grad_does_not_reach_torchs_crashing_backward():
    ours, theirs = pair(NORMS["group + swish"].build())
    x = torch.randn(IMAGES).to(memory_format=torch.channels_last)
    assert_close(ours(x), theirs(x))


def test_the_layers_own_errors_stay():
    with pytest.raises(ValueError, match="expected 4D input"):
        isonorm.convert(BatchNormAct())(torch.randn(ROWS))


def test_the_first_call_may_be_inside_a_checkpoint_or_a_transform():
    ours, theirs = pair(Written(lambda m, x: llama(m, x)))
    x = torch.randn(2, 3, 4, 5, WIDTH)
    found = observe(lambda x: checkpoint(ours, x, use_reentrant=False), ours, [x])
    assert_alike(found, observe(theirs, theirs, [x]))
    with isonorm.use_backend("fallback"):  # kernels that were asked for would refuse a transform
        jacobians = [torch.func.vmap(torch.func.jacrev(m))(x[0, 0, 0]) for m in (ours, theirs)]
    assert_close(*jacobians)


@pytest.mark.parametrize("sync", [False, True])
def test_copies_and_pickles_stay_converted(sync):
    model = nn.Sequential(BatchNormAct(), nn.Linear(6, WIDTH), Written(llama)).eval()
    x, keys = torch.randn(IMAGES), list(model.state_dict())
    wanted = model(x)
    isonorm.convert(isonorm.convert(model, sync=sync))
    for twin in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert list(map(type, twin)) == list(map(type, model))
        assert (kernel_calls(twin, x), list(twin.state_dict())) == (2, keys)
        assert_close(twin(x), wanted)
    assert [type(layer) for layer in isonorm.revert(twin)] == [BatchNormAct, nn.Linear, Written]
    assert vars(twin[0]).keys() == vars(BatchNormAct()).keys()


def test_a_model_on_the_meta_device_is_converted():
    with torch.device("meta"):
        layer = isonorm.convert(Written(llama))
        assert layer(torch.empty(ROWS)).shape == ROWS
    layer.load_state_dict(Written(llama).state_dict(), assign=True)
    assert kernel_calls(layer, torch.randn(ROWS)) == 1


def test_tracers_and_padded_batches_see_the_layer_as_it_was_written():
    ours, theirs = pair(nn.Sequential(Written(llama)))
    x = torch.randn(ROWS)
    assert torch.fx.symbolic_trace(ours).code == torch.fx.symbolic_trace(theirs).code
    assert torch.equal(torch.compile(ours, backend="eager", fullgraph=True)(x), theirs(x))
    assert torch.equal(torch.export.export(ours, (x,)).module()(x), theirs(x))
    assert_close(ours(isonorm.pad([x[0], x[1, :2]])).unpad()[1], theirs(x[1, :2]))


def test_revert_leaves_a_layer_with_an_option_and_sync_keeps_it():
    model = nn.Sequential(
        isonorm.BatchNorm2d(WIDTH, activation="relu"),
        isonorm.LayerNorm(WIDTH, dim=1),
        isonorm.RMSNorm(6, weight_offset=1.0),
        isonorm.GroupNorm(2, WIDTH),
    )
    x = torch.randn(IMAGES)
    wanted, classes = model(x), list(map(type, model))
    assert type(isonorm.convert(model, sync=True)[0]) is isonorm.SyncBatchNorm
    assert_close(model(x), wanted)
    with pytest.warns(UserWarning, match=r"0 \(SyncBatchNorm\), 1 \(LayerNorm\), 2 \(RMSNorm\)\.$"):
        isonorm.revert(model)
    assert list(map(type, model)) == [*classes[:3], nn.GroupNorm]
    assert_close(model(x), wanted)


def test_a_forward_sees_its_tensors_and_classes_as_they_are():
    class Base(nn.Module):
        eps = 1e-6

    class Norm(Base):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(WIDTH))
            self.weight.is_centred = True

        def forward(self, x):
            x = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
            for weight in self.parameters():
                x = x * (1 + weight if getattr(weight, "is_centred", False) else weight)
            return x

    theirs, x = Norm(), torch.randn(ROWS)
    ours = isonorm.convert(copy.copy(theirs))
    assert kernel_calls(ours, x) == 1
    assert_close(ours(x), theirs(x))
    Base.eps = 5.0
    assert_close(ours(x), theirs(x))
    type(ours).eps = theirs.eps = 1.0
    assert_close(ours(x), theirs(x))


def test_a_class_that_cannot_be_subclassed_is_left():
    class Registered(Written):
        def __init_subclass__(cls, *, name):
            super().__init_subclass__()

    class MyNorm(Registered, name="mine"):
        pass

    assert isonorm.survey(MyNorm(llama)).left == {"": "a subclass of it needs arguments"}


def test_convert_after_exact():
    theirs, x = nn.Sequential(Written(llama)), torch.randn(ROWS)
    ours = isonorm.convert(isonorm.exact(copy.deepcopy(theirs)))
    assert kernel_calls(ours, x) == 1
    assert_close(ours(x), theirs(x))
    assert vars(isonorm.revert(ours)[0]).keys() == vars(theirs[0]).keys()
