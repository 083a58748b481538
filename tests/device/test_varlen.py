"""Variable-length attention checks itself at its first use."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import isonorm
from isonorm._ops import selfcheck
from isonorm._padded.rules import varlen

REAL = varlen.flash_attention
FAULTS = {
    "differed": lambda *args, **options: REAL(*args, **options | {"is_causal": False}),
    "failed": mock.Mock(side_effect=TypeError("no such argument")),
}


def check_attention(device, lengths=(9, 4, 6)):
    def attend(x):
        q = x.transpose(1, 2)
        k = q[:, :2].cos()
        return F.scaled_dot_product_attention(q, k, -k, is_causal=True, scale=0.3, enable_gqa=True)

    samples = [torch.randn(n, 4, 16).half() for n in lengths]
    outputs = attend(isonorm.pad(samples).to(device)).unpad()
    for found, x in zip(outputs, samples, strict=True):
        torch.testing.assert_close(
            found.cpu().float(), attend(x[None].float())[0], rtol=0, atol=4e-3
        )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_kernel_is_left_alone_with_one_warning(fault, device):
    with (
        mock.patch.dict(selfcheck._faults, clear=True),
        mock.patch.object(varlen, "flash_attention", FAULTS[fault]),
        pytest.warns(UserWarning, match=f"variable-length attention {fault}") as caught,
    ):
        check_attention(device), check_attention(device)
    assert len(caught) == 1


def test_fewer_keys_than_queries_need_enable_gqa(device):
    q = isonorm.pad([torch.randn(n, 4, 16).half() for n in (3, 5)]).to(device).transpose(1, 2)
    with pytest.raises(RuntimeError):
        F.scaled_dot_product_attention(q, q[:, :2], q[:, :2])


@pytest.mark.parametrize("lengths", [(9, 4, 6), (1, 1), (3, 0, 2)], ids=str)
def test_the_real_kernel_passes(lengths, device):
    with mock.patch.object(varlen, "from_data", wraps=varlen.from_data) as kernel_results:
        check_attention(device, lengths)
    assert kernel_results.call_count == all(lengths)


def test_dropout_has_its_rate_and_the_same_mask_in_backward(device):
    """With equal scores and one-hot values, the output is the weights that were kept."""
    lengths, rate = (64, 40, 57), 0.25
    values = [torch.eye(n, 64)[:, None].repeat(1, 4, 1).half().to(device) for n in lengths]
    v = isonorm.pad([x.requires_grad_() for x in values]).transpose(1, 2)
    with mock.patch.object(varlen, "from_data", wraps=varlen.from_data) as kernel_results:
        outputs = F.scaled_dot_product_attention(v * 0, v * 0, v, dropout_p=rate).unpad()
    assert kernel_results.call_count == 1
    grads = torch.autograd.grad(sum(y.float().sum() for y in outputs), values)
    for n, y, grad in zip(lengths, outputs, grads, strict=True):
        kept = y.detach().cpu().float()[..., :n] * n * (1 - rate)
        torch.testing.assert_close(kept, kept.round().clamp(0, 1), rtol=0, atol=5e-3)
        assert kept.mean().item() == pytest.approx(1 - rate, abs=0.025)
        wanted = y.detach().cpu().float().sum(1)[:, :n].T
        torch.testing.assert_close(grad.cpu().float()[..., 0], wanted, rtol=0, atol=5e-3)
