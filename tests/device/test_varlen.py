"""Variable-length attention checks itself at its first use."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import isonorm
from isonorm._ops import selfcheck
from isonorm._padded.rules import varlen

REAL = varlen._kernel
FAULTS = {
    "differed": lambda *args, is_causal, scale: REAL(*args, is_causal=False, scale=scale),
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
        mock.patch.object(varlen, "_kernel", FAULTS[fault]),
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
    with mock.patch.object(varlen, "wrapped", wraps=varlen.wrapped) as kernel_results:
        check_attention(device, lengths)
    assert kernel_results.call_count == all(lengths)
