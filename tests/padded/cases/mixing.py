"""Cases that combine positions: products, attention, recurrence and reductions."""

import torch
import torch.nn.functional as F
from torch import nn

from isonorm import functional as ours

from .parts import (
    band,
    by_bmm,
    by_hand,
    frames,
    heads,
    mha,
    rnn,
    shorter,
    tokens,
)

PRODUCTS = {
    "linear": lambda x, p: (F.linear(frames(x), p(3, 4), bias=p(3)), F.linear(frames(x), p(4))),
    "bilinear": lambda x, p: F.bilinear(frames(x), frames(x).cos(), p(2, 4, 4), p(2)),
    "embedding": lambda x, p: (
        F.embedding(tokens(x), p(5, 3), padding_idx=1),
        F.one_hot(tokens(x), 5),
    ),
    "matmul": lambda x, p: (
        p(3, 4) @ x,
        frames(x) @ p(4),
        p(4) @ x,
        torch.matmul(frames(x), other=p(4, 2)),
    ),
    "sum over time": lambda x, p: (
        x @ frames(x),
        x.bmm(torch.ones(frames(x).shape, dtype=x.dtype)),
    ),
    "addmm": lambda x, p: torch.addmm(p(3), frames(x).reshape(-1, 4), p(4, 3)),
    "einsum": lambda x, p: (
        torch.einsum("nct,ncs->nts", x, shorter(x)),
        torch.einsum("...t,...t", x, x),
    ),
    "cosine": lambda x, p: (F.cosine_similarity(x, p(4, 1)), F.cosine_similarity(x, x.cos(), -1)),
    "distances": lambda x, p: (
        torch.cdist(frames(x), frames(shorter(x))) + torch.cdist(frames(x), p(1, 4), 1)
    ),
    "attention by hand": by_hand,
    "attention by bmm": by_bmm,
    "sdpa": lambda x, p: F.scaled_dot_product_attention(
        heads(x), heads(shorter(x)), heads(shorter(x))
    ),
    "sdpa, causal": lambda x, p: F.scaled_dot_product_attention(*[heads(x)] * 3, is_causal=True),
    "sdpa, causal across": lambda x, p: F.scaled_dot_product_attention(
        heads(x), *[heads(shorter(x))] * 2, is_causal=True
    ),
    "sdpa, band": lambda x, p: F.scaled_dot_product_attention(*[heads(x)] * 3, attn_mask=~band(x)),
    "sdpa, bias": lambda x, p: F.scaled_dot_product_attention(
        *[heads(x)] * 3, (frames(x) @ x)[:, None] * p(2, 1, 1)
    ),
    "sdpa, latents": lambda x, p: F.scaled_dot_product_attention(p(1, 2, 3, 2), heads(x), heads(x)),
    "sdpa, plain keys": lambda x, p: F.scaled_dot_product_attention(
        heads(x), p(1, 2, 3, 2), p(1, 2, 3, 5)
    ),
    "sdpa, grouped": lambda x, p: F.scaled_dot_product_attention(
        heads(x), *[heads(x)[:, :1]] * 2, enable_gqa=True
    ),
    "multi-head": mha(lambda m, x, y: m(x, x, x)),
    "multi-head, across": mha(lambda m, x, y: m(x, y, y.sin(), average_attn_weights=False)),
    "multi-head, band": mha(lambda m, x, y: m(x, x, x, attn_mask=band(frames(x)))),
    "multi-head, key mask": mha(
        lambda m, x, y: m(x, x, x, (x[..., 0] < x[:, :1, 0]), need_weights=False)
    ),
    "multi-head, extra keys": mha(lambda m, x, y: m(x, y, y, need_weights=False), add_bias_kv=True),
    "lstm": rnn(nn.LSTM, num_layers=2, bidirectional=True, batch_first=True),
    "lstm, projected": rnn(nn.LSTM, proj_size=2),
    "gru": rnn(nn.GRU, bidirectional=True),
    "rnn": rnn(nn.RNN, nonlinearity="relu", batch_first=True),
    "gru across each frame": lambda x, p: p.module(nn.GRU, 2, 3, batch_first=True)(
        frames(x).reshape(-1, 2, 2)
    )[0],
}

REDUCE = "sum mean amax amin prod max min argmax argmin logsumexp var std median"
REDUCTIONS = {
    **{f"{n}(-1)": lambda x, p, n=n: getattr(x, n)(-1) for n in REDUCE.split()},
    **{
        f"{n}(1)": lambda x, p, n=n: getattr(torch, n)(x, dim=1, keepdim=True)
        for n in REDUCE.split()
    },
    "several dimensions": lambda x, p: (x.mean((1, 2)), x.sum([-1, 1], True), x.amax(dim=(1, 2))),
    "numpy names": lambda x, p: x.mean(axis=-1, keepdims=True),
    "moments": lambda x, p: (
        *torch.var_mean(x, -1, False),
        *torch.std_mean(x, (1, 2), correction=2, keepdim=True),
    ),
    "logic": lambda x, p: (
        (x > 1).any(-1),
        (x > -1).all(dim=2),
        (x > 0).sum(-1),
        x.relu().count_nonzero(2),
    ),
    "norms": lambda x, p: (
        x.norm(dim=-1),
        x.norm(1, 1),
        torch.linalg.vector_norm(x, -torch.inf, 2),
        torch.linalg.norm(x, dim=(1, 2)),
    ),
    "pairwise": lambda x, p: torch.max(x, p(4, 1)) + x.min(other=x.cos()),
    "softmax": lambda x, p: (
        x.softmax(-1),
        F.softmax(x, 1),
        torch.log_softmax(x, 2),
        F.log_softmax(x, dim=1),
    ),
    "softmin": lambda x, p: F.softmin(x, -1),
    "normalize": lambda x, p: (
        F.normalize(x),
        F.normalize(x, 1, -1),
        ours.normalize(x, dim=(1, 2)),
    ),
    "layer norm": lambda x, p: (
        F.layer_norm(frames(x), (4,), p(4), p(4)),
        F.layer_norm(x, x.shape[1:]),
    ),
    "rms norm": lambda x, p: (F.rms_norm(frames(x), (4,), p(4)), ours.rms_norm(x, x.shape[2:])),
    "a mask of one's own": lambda x, p: (
        ours.group_norm(x, 2, mask=x[:, 0] > -1),
        ours.softmax(x, -1, mask=x > -1),
        ours.layer_norm(frames(x), (4,), mask=x[:, 0] > 0),
    ),
    "stft": lambda x, p: (
        torch.stft(x[:, 0], 4, 2, window=p(4), return_complex=True),
        x[:, 0].stft(4, window=p(4), center=False, return_complex=True).abs(),
    ),
    "unfold": lambda x, p: x.unfold(-1, 3, 2),
    "pointwise losses": lambda x, p: (
        F.mse_loss(x, x.cos(), reduction="none"),
        F.binary_cross_entropy(x.sigmoid(), x.cos().square(), reduction="none"),
    ),
    "cross entropy": lambda x, p: (
        F.cross_entropy(x, tokens(x).clamp(max=3), reduction="none", label_smoothing=0.1),
        F.cross_entropy(x, x.cos().softmax(1), reduction="none"),
    ),
}
