"""One meaning, with and without `exact`: each sample's own result, all samples, or an error."""

import copy
import gc
import math
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable

import isonorm
from isonorm import PaddingError
from isonorm._padded import registry

from .models import Call, clips
from .oracle import assert_matches_unpadded
from .programs import put

pytestmark = pytest.mark.filterwarnings("ignore:.*runs sample by sample", "ignore:To copy")
with_and_without = pytest.mark.parametrize(
    "wrap", [lambda f: isonorm.exact(Call(f), strict=True), Call], ids=["exact", "bare"]
)


def frames(lengths=(9, 4, 6)):
    return [x.T.contiguous() for x in clips(lengths)]


def written_copy(x):
    v = x.mT.flip(2)
    w = v.contiguous()
    w += 1
    return v


def in_decibels(x, top_db=2.0):
    """As torchaudio's `AmplitudeToDB`, which takes the batch of a 3-d input for its channels."""
    db = x.abs().log10().reshape(-1, *x.shape[-3:])
    peak = db.amax(dim=(-3, -2, -1))
    return torch.max(db, (peak - top_db).view(-1, 1, 1, 1)).reshape(x.shape)


def after(write):
    return lambda x: (y := x * 1, write(y))[0]


APART = {
    "a padded size": lambda x: x.sum(1) / x.shape[1],
    "a size in a factory": lambda x: x + torch.arange(x.size(1))[:, None] + torch.ones(x.shape),
    "a peak": lambda x: x / x.max(),
    "the peak of pooled features": lambda x: x.mean(1) / x.mean(1).max(),
    "decibels": in_decibels,
    "Variable": lambda x: x * Variable(x.detach()).mean(1, keepdim=True),
    "a write to the last position": after(lambda x: x[:, -1].zero_()),
    "an assignment to one value": after(lambda x: put(x, (slice(None), -1, 0), x[:, -1, 0] * 2)),
    "an assignment to the last position": after(lambda x: put(x, (slice(None), -1), x[:, -1] * 2)),
    "adding the flip": after(lambda x: x.add_(x.flip(1))),
    "a write after sorting": lambda x: (y := x * 1, y.sort(1).values + y.mul_(2))[1],
    "a write to a contiguous copy": written_copy,
    "a write to a trimmed copy": after(lambda x: x.mT[:, :2].contiguous().relu_()),
    "an input by keyword": lambda x: torch.flip(dims=[1], input=x) / torch.max(input=x),
    "NumPy's names": lambda x: torch.sum(a=x, axis=1) + torch.linalg.vector_norm(x=x, dim=1),
    "a product by keywords": lambda x: torch.matmul(other=x, input=x.mT),
    "an input in second place": lambda x: torch.where(other=-x, input=x, condition=x > 0),
    "a value before its mask": lambda x: torch.masked_fill(x, value=x.mean(), mask=x > 0),
    "elements": lambda x: x * torch.isin(elements=x.round(), test_elements=torch.zeros(1)),
    "an element": lambda x: x * torch.isin(element=0.0, test_elements=x.round()),
    "an axis": lambda x: x.index_select(axis=1, index=torch.tensor([0, 2])),
    "a fill": lambda x: torch.fill(x, x.sum()),
    "a write to a view by keywords": after(
        lambda x: torch.index_put_(indices=(x[:, 1:] > 0,), input=x[:, 1:], values=x.new_ones(()))
    ),
    "a causal trim": lambda x: (y := x.mT.contiguous(), y[..., :-1].contiguous().relu_())[0],
}


@with_and_without
@pytest.mark.parametrize("name", APART)
def test_code_that_keeps_the_samples_apart(name, wrap):
    for lengths in (9, 4, 6), (5, 5, 5, 5), (7,):
        model = wrap(APART[name])
        assert_matches_unpadded(model, frames(lengths), (0,), [], alone=APART[name], rtol=1e-9)


def viewed_total(x):
    total = torch.zeros(1, 4, dtype=x.dtype)
    view = total[0]
    total += x.sum(1)
    return view + 0


ONE_NUMBER = {
    "range": lambda x: x * len(range(x.shape[1])),
    "math": lambda x: x * math.log(x.shape[1]),
    "a branch": lambda x: x if x.shape[1] % 2 else -x,
    "a branch on values": lambda x: x if x.sum() > 0 else -x,
    "item": lambda x: x / x.detach().max().item() * float(x.detach().min()),
    "torch.Tensor": lambda x: x * torch.Tensor(x.detach().float()).mean(1, keepdim=True),
    "torch.tensor": lambda x: torch.tensor(x.detach()) * x * len(range(x.shape[1])),
    "a view of a plain total": viewed_total,
}


@pytest.mark.parametrize("name", ONE_NUMBER)
def test_where_python_needs_one_number_exact_splits_and_a_bare_batch_raises(name):
    function = ONE_NUMBER[name]
    assert_matches_unpadded(isonorm.exact(Call(function)), frames(), (0,), [], rtol=1e-9)
    with pytest.raises(PaddingError):
        function(isonorm.pad(frames()))
    with pytest.raises(PaddingError, match=r"the model itself \(Call.forward\).*strict=True"):
        isonorm.exact(Call(function), strict=True)(isonorm.pad(frames()))


def contrastive(pooled):
    scores = F.normalize(pooled) @ F.normalize(pooled.cos()).T
    targets = torch.arange(len(scores))
    return F.cross_entropy(scores, targets) + F.cross_entropy(scores.t(), targets)


ACROSS = {
    "in-batch negatives": contrastive,
    "a mean": lambda p: p - p.mean(0),
    "a roll": lambda p: p * p.roll(1, 0),
    "a softmax": lambda p: p.softmax(0) + F.normalize(p, dim=0),
    "distances": lambda p: torch.cdist(p, p * 2) + (p[:, None] - p[None]).sum(-1),
    "the batch size": lambda p: p * p.shape[0] + len(p),
    "the first sample": lambda p: p + p[0] + p[-1:],
    "a covariance": lambda p: torch.cov(p.T),
}


@with_and_without
@pytest.mark.parametrize("name", ACROSS)
def test_code_that_compares_the_samples_gets_all_of_them(name, wrap):
    samples = [x.requires_grad_() for x in frames()]
    actual = wrap(lambda x: ACROSS[name](x.mean(1)))(isonorm.pad(samples))
    expected = ACROSS[name](torch.stack([x.mean(0) for x in samples]))
    torch.testing.assert_close(actual, expected)
    grads = [torch.autograd.grad(y.sin().sum(), samples) for y in (actual, expected)]
    torch.testing.assert_close(*grads)


@with_and_without
def test_a_batch_norm_by_hand(wrap):
    def forward(x):
        return (x - x.mean((0, 1))) / (x.square().sum((0, 1)) / (x.shape[0] * x.shape[1]))

    joined = forward(torch.cat(frames())[None])[0]
    torch.testing.assert_close(torch.cat(wrap(forward)(isonorm.pad(frames())).unpad()), joined)


@pytest.mark.parametrize("name", ["in-batch negatives", "a mean", "a roll"])
def test_a_split_method_never_gives_such_code_a_batch_of_one(name):
    model = isonorm.exact(Call(lambda x: ACROSS[name](x.mean(1) * len(range(x.shape[1])))))
    with pytest.raises(PaddingError, match=r"Call.forward.*must see the whole batch"):
        model(isonorm.pad(frames()))


def test_a_loss_by_hand_is_the_batchs():
    samples = [x.requires_grad_() for x in frames()]
    total, numbers = torch.zeros((), dtype=torch.float64), []
    for x in isonorm.pad(samples), torch.cat(samples)[None]:
        loss = x.square().mean() + 0.1 * x.abs().sum() / x.numel()
        total += loss.detach()
        numbers.append((float(loss.item()), f"{loss:.4f}", torch.autograd.grad(loss, samples)))
    assert numbers[0][1] == numbers[1][1]
    torch.testing.assert_close(numbers[0][::2], numbers[1][::2], check_dtype=False)
    assert total.item() == pytest.approx(2 * numbers[1][0])


def test_the_number_of_such_a_loss_is_never_taken_for_each_samples_own():
    x = isonorm.pad(frames())
    with pytest.raises(PaddingError, match=r"leave out \.item\(\)"):
        x / (x.max().item() + 1)
    with pytest.raises(PaddingError, match=r"Use \.item\(\)"):
        float(x.mean())


class Encoder(nn.Module):
    def forward(self, x):
        return x * 2

    def encode(self, x):
        return self(x).sum(1) / len(range(x.shape[1]))


def test_sizes_mean_the_same_in_every_method_hook_and_thread():
    def mean(x):
        return x.sum(1) / x.shape[1]

    model, x, seen = isonorm.exact(Encoder()), isonorm.pad(frames()), []
    seen.append(model.encode(x))
    model.register_forward_hook(lambda module, args, y: seen.append(mean(y)))
    seen.append(mean(model(x)))
    with ThreadPoolExecutor(1) as pool:
        seen.append(isonorm.exact(Call(lambda x: pool.submit(mean, x * 2).result()))(x))
    torch.testing.assert_close(seen, [torch.stack([2 * y.mean(0) for y in frames()])] * 4)


def splitting(state=lambda: None):
    return Call(lambda x: (state(), x * len(range(x.shape[1])))[1])


def test_a_split_warns_once_with_the_module_and_the_reason():
    model = isonorm.exact(nn.Sequential(nn.Tanh(), splitting(), splitting()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for lengths in (9, 4, 6), (3, 5), (2, 7):
            model(isonorm.pad(frames(lengths)))
    (warning,) = caught
    assert warning.filename == __file__
    assert str(warning.message).startswith(
        "module '1' (Call.forward) runs sample by sample, as do 1 more of its kind, because a size"
    )


def test_a_large_array_is_added_to_once():
    model = splitting(lambda: np.add(model.array, 1, out=model.array))
    model.array = np.zeros(70_000)
    isonorm.exact(model)(isonorm.pad(frames()))
    assert (model.array == 1).all()


@pytest.mark.parametrize("changes", ["a buffer", "an attribute", "a list"])
def test_a_split_that_is_first_needed_after_many_calls(changes):
    def change():
        if changes == "a buffer":
            model.steps += 1
        elif changes == "an attribute":
            model.calls += 1
        else:
            model.log.append(1)

    inner = Call(lambda x: x if x.shape[1] > 3 else -x)
    model = Call(lambda x: (change() if len(x) == 2 else None, inner(x))[1], inner)
    model.register_buffer("steps", torch.zeros(()))
    model.calls, model.log = 0, []
    isonorm.exact(model)
    for _ in range(5):
        model(isonorm.pad(frames()))
    short = frames((5, 2))
    if changes == "a list":  # which is no longer saved, since no call has changed it
        with pytest.raises(PaddingError, match=r"cannot be undone.*Call the model again"):
            model(isonorm.pad(short))
        model.log.clear()
    torch.testing.assert_close(model(isonorm.pad(short)).unpad(), [short[0], -short[1]])
    assert model.steps + model.calls + len(model.log) == 1


@pytest.mark.parametrize("error", [NameError, torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("is_split", [False, True])
def test_an_error_is_raised_and_forgotten(error, is_split, monkeypatch):
    errors = [error]

    def rule(function, x):
        if errors:
            raise errors.pop()
        return x * 2

    monkeypatch.setitem(registry.USER_RULES, torch.special.erfcx, rule)
    registry.PLANS.clear()
    scale = (lambda x: len(range(x.shape[1]))) if is_split else (lambda x: x.shape[1])
    model = isonorm.exact(nn.Sequential(Call(lambda x: scale(x) * torch.special.erfcx(x))))
    with pytest.raises(error):
        model(isonorm.pad(frames()))
    output = model(isonorm.pad(frames())).unpad()
    torch.testing.assert_close(output, [2 * x * len(x) for x in frames()])
    notes = isonorm.check(model, frames(), run=lambda model, x: model(x)).per_sample
    assert list(notes) == ["0"] * is_split
    registry.PLANS.clear()


@pytest.mark.parametrize("duplicate", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_uses_its_own_weights(duplicate):
    twin = duplicate(isonorm.exact(nn.Linear(4, 1, bias=False).double()))
    twin._parameters = {"weight": torch.ones(1, 4, dtype=torch.float64), "bias": None}
    expected = [x.sum(1, keepdim=True) for x in frames()]
    torch.testing.assert_close(twin(isonorm.pad(frames())).unpad(), expected)


def test_a_model_and_its_batches_are_freed_without_the_collector():
    gc.collect()
    gc.disable()
    try:
        model = isonorm.exact(nn.Sequential(nn.Linear(4, 4).double(), splitting()))
        for _ in range(3):
            # Equal lengths share their tables, so these are lengths that no other test keeps alive.
            y = model(x := isonorm.pad(frames((23, 11, 17))))
        alive = [weakref.ref(value) for value in (model, model[0].weight, x, x._batch, y._data)]
        del model, x, y
        assert [ref() for ref in alive] == [None] * 5
    finally:
        gc.enable()


def test_results_without_padding_work_as_plain_tensors_do():
    pooled, expected = isonorm.pad(frames()).mean(1), torch.stack([x.mean(0) for x in frames()])
    np.testing.assert_allclose(pooled.numpy(), expected.numpy())
    other = isonorm.pad(frames((2, 3))).amax(1)
    assert torch.cat([pooled, other]).shape == (5, 4)
    assert (pooled @ other.T).shape == (3, 2)
    assert (pooled.argmax(1) == expected.argmax(1)).float().mean().item() == 1
    assert (pooled > 0).sum().item() == (expected > 0).sum()
    torch.testing.assert_close(pickle.loads(pickle.dumps(pooled)), expected)


def test_each_sample_looks_up_an_embedding_in_its_own_table():
    length = isonorm.pad([torch.ones(2), torch.ones(4)]).shape[1]
    table = (torch.arange(length) / length)[:, None]
    found = torch.embedding(table, torch.tensor([1]))
    assert [x.item() for x in found.unpad()] == [0.5, 0.25]


@with_and_without
@pytest.mark.parametrize("prototypes", [2, 3, 6])
@pytest.mark.parametrize(
    "scores",
    [
        lambda table, pooled: F.linear(table, pooled).T,
        lambda table, pooled: torch.inner(table, pooled).T,
        lambda table, pooled: torch.tensordot(table, pooled, ([1], [1])).T,
        lambda table, pooled: torch.kron(pooled, table).view(pooled.shape[0], -1),
    ],
    ids=["linear", "inner", "tensordot", "kron"],
)
def test_an_operation_without_a_rule_may_move_the_batch_of_a_pooled_tensor(
    scores, prototypes, wrap
):
    samples = frames()
    table = torch.randn(prototypes, samples[0].shape[1], dtype=samples[0].dtype)

    def model(x):
        y = scores(table, x.mean(1))
        return y / y.max() / x.shape[1]

    expected = [model(sample[None])[0].tolist() for sample in samples]
    torch.testing.assert_close(wrap(model)(isonorm.pad(samples)).tolist(), expected)


def test_masked_scatter_gives_no_sample_the_values_that_another_leaves_over():
    def scatter(x):
        return x.masked_scatter(x > 1.5, x * 10)

    batch = isonorm.pad([torch.tensor([1.0, 2.0, 3.0]), torch.tensor([4.0, 5.0])])
    assert isonorm.exact(Call(scatter))(batch).tolist() == [[1, 10, 20], [40, 50]]
    with pytest.raises(PaddingError, match="leaves over"):
        scatter(batch)
    assert scatter(batch + 1).tolist() == [[20, 30, 40], [50, 60]]
