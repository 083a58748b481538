"""The oracle for tracking: run each sample by itself, as a plain tensor, and compare."""

import torch

import isonorm
from isonorm import PaddedTensor


def poisoned(samples, dims):
    """A leaf batch with NaN in its padding, and its PaddedTensor. `dims` count on a sample."""
    batch = isonorm.pad([sample.detach() for sample in samples], dims)
    is_float = batch.is_floating_point()
    leaf = batch.filled(torch.nan if is_float else 10**6).requires_grad_(is_float)
    return leaf, isonorm.as_padded(leaf, batch.lengths, dim=[d + 1 for d in dims])


def rows(output, count):
    """Each sample's part of an output. A plain one has its batch on dimension 0."""
    return output.unpad() if isinstance(output, PaddedTensor) else list(output.chunk(count))


def as_tuple(output):
    return tuple(output) if isinstance(output, tuple | list) else (output,)


def objective(tensor):
    """A loss that gives each position its own weight, so that a misplaced value shows."""
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
    weights = torch.arange(1, len(values) + 1, dtype=values.dtype, device=values.device).cos()
    return (values * weights).sum()


def gradients(outputs, inputs):
    losses = [objective(output) for output in outputs if output.requires_grad]
    if not losses:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(sum(losses), inputs, materialize_grads=True)


def assert_close(actual, expected, rtol, scale=None):
    """Equal within `rtol` of the largest expected value. A batch dimension of 1 may differ."""
    assert type(actual) is torch.Tensor
    actual, expected = actual.detach().squeeze(), expected.detach().squeeze()
    if scale is None:
        finite = expected[expected.isfinite()]
        scale = (
            max(finite.abs().max().item(), 1e-3)
            if finite.numel() and finite.is_floating_point()
            else 1
        )
    torch.testing.assert_close(actual, expected, rtol=0, atol=rtol * scale, equal_nan=True)


def assert_matches_unpadded(forward, samples, dims, parameters, *, alone=None, rtol=1e-6):
    """Outputs, and the gradients of input and parameters, with NaN in the padding."""
    parameters = list(parameters)
    leaf, batch = poisoned(samples, dims)
    outputs = [rows(output, len(samples)) for output in as_tuple(forward(batch))]
    actual = [part for parts in zip(*outputs, strict=True) for part in parts]
    samples = [sample.detach().requires_grad_(leaf.requires_grad) for sample in samples]
    expected = [part for x in samples for part in as_tuple((alone or forward)(x[None].clone()))]
    for a, e in zip(actual, expected, strict=True):
        assert_close(a, e, rtol)

    if not leaf.requires_grad:  # tokens
        assert_gradients_close(gradients(actual, parameters), gradients(expected, parameters), rtol)
        return outputs
    input_grad, *grads = gradients(actual, [leaf, *parameters])
    wanted = gradients(expected, [*samples, *parameters])
    assert_close(input_grad, isonorm.pad(wanted[: len(samples)], dims).filled(0), rtol)
    assert_gradients_close(grads, wanted[len(samples) :], rtol)
    return outputs


def assert_gradients_close(actual, expected, rtol):
    """Each on its own scale, unless it is 0 but for rounding, as for a bias before a norm."""
    largest = max((grad.abs().max().item() for grad in expected), default=0)
    for a, e in zip(actual, expected, strict=True):
        assert e.isfinite().all()
        assert_close(a, e, rtol, scale=max(e.abs().max().item(), 1e-4 * largest, 1e-3))
