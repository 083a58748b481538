"""Run a call on a packed batch, so that the oracles for padded ones can judge it."""

import torch
import torch.nn.functional as F

from isonorm import functional as ours

from .steps import CALLS


def mask_for(lengths):
    return torch.arange(max(*lengths, 1)) < torch.tensor(lengths).view(-1, 1, 1)


def offsets_for(lengths):
    return F.pad(torch.tensor(lengths).cumsum(0), (1, 0))


def packing(call, lengths, spare=3, fill=0.0):
    """`call(x, offsets=...)` as a function of (N, C, T). NaN fills the `spare` rows."""
    valid, total = mask_for(lengths)[:, 0], sum(lengths)

    def pack(t):
        rows = F.pad(t.mT[valid], (0, 0, 0, spare), value=torch.nan)
        if rows.requires_grad:
            rows.register_hook(lambda grad: assert_filled(grad, 0.0))
        return rows

    def assert_filled(rows, value):
        assert (rows[total:] == value).all()

    def unpack(rows, like):
        assert_filled(rows, fill)
        return rows.new_full(like.mT.shape, fill).index_put((valid,), rows[:total]).mT

    def padded(x, mask=None, **options):
        options |= {key: pack(options[key]) for key in ("residual", "gate") if key in options}
        options |= {key: options[key][..., 0] for key in ("scale", "shift") if key in options}
        result = call(pack(x), offsets=offsets_for(lengths), **options)
        return tuple(unpack(t, x) for t in result) if type(result) is tuple else unpack(result, x)

    return padded


def packed(norm, lengths, spare=3):
    """An entry of the table of norms, run on a packed batch."""

    def call(x, weight, bias, offsets):
        if norm.denominator is None:
            return getattr(ours, norm.name.replace("-", "_"))(x, 0, offsets=offsets)
        return CALLS[norm.name](x, weight=weight, bias=bias, offsets=offsets)

    padded = packing(call, lengths, spare, norm.fill)
    return norm._replace(call=lambda x, w, b, m: padded(x, weight=w, bias=b))
