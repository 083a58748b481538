"""Cases for one to three padded dimensions."""

import torch
import torch.nn.functional as F
from torch import nn

import isonorm

from .parts import (
    layer,
)


def spatial(k):
    """The layers that exist for k = 1, 2 and 3 padded dimensions."""

    def of(name, *args, library=nn, **kwargs):
        return layer(getattr(library, f"{name}{k}d"), *args, **kwargs)

    modes = "zeros", "reflect", "replicate", "circular"
    linear = ("linear", "bilinear", "trilinear")[k - 1]
    return {
        **{f"conv, {m}": of("Conv", 4, 2, 3, 2, 2, padding_mode=m) for m in modes},
        **{
            f"conv, same, {m}": of(
                "Conv", 4, 4, 2, padding="same", dilation=3, groups=4, padding_mode=m
            )
            for m in modes
        },
        "conv, valid": of("Conv", 4, 2, 2, 3, "valid", 2),
        "conv, pointwise": of("Conv", 4, 2, 1),
        "conv, strided to the same size": of("Conv", 4, 2, 1, 2, 3),
        "transposed": of("ConvTranspose", 4, 2, 3, 2, 1, 1, dilation=2),
        "max pool": of("MaxPool", 3, 2, 1),
        "max pool, ceil": of("MaxPool", 2, 3, 1, 2, ceil_mode=True),
        "average pool": of("AvgPool", 3, 2, 1),
        "average pool, ceil": of("AvgPool", 3, 2, 1, ceil_mode=True),
        "average pool, ceil, no border": of("AvgPool", 4, 3, 2, True, False),
        "average pool, no border": of("AvgPool", 3, 1, 1, count_include_pad=False),
        "power pool": of("LPPool", 2, 3, 2),
        "global average": of("AdaptiveAvgPool", 1),
        "global max": of("AdaptiveMaxPool", 1),
        "adaptive average": of("AdaptiveAvgPool", 3),
        "adaptive max": of("AdaptiveMaxPool", 2),
        "pad": lambda x, p: (
            F.pad(x, (1, 2) * k + (1, 0)),
            F.pad(x, (-1, 2) * k, value=3.0),
            F.pad(x, (0, -1)),
        ),
        "nearest": lambda x, p: (
            F.interpolate(x, scale_factor=3),
            F.interpolate(x, None, 2.0, "nearest-exact"),
        ),
        "resample": lambda x, p: (
            F.interpolate(x, scale_factor=0.7),
            F.interpolate(x, None, 2, linear, True),
        ),
        "batch norm, eval": lambda x, p: F.batch_norm(
            x, p(4).detach(), p(4).detach().exp(), p(4), p(4)
        ),
        "instance norm": of("InstanceNorm", 4, affine=True),
        "our instance norm": of("InstanceNorm", 4, affine=True, library=isonorm),
        "group norm": layer(nn.GroupNorm, 2, 4),
    }


def pixels(x, p):
    flat = x.flatten(2).transpose(1, 2)
    attended = F.scaled_dot_product_attention(flat, flat, flat) + flat.mean(1, keepdim=True)
    return F.conv2d(attended.transpose(1, 2).reshape(x.shape), p(2, 4, 3, 3), padding=1)


def along_rows(x, p):
    rows = x.permute(0, 2, 3, 1).flatten(0, 1)
    return p.module(nn.LSTM, 4, 2, bidirectional=True, batch_first=True)(rows)[0]


IMAGES = {
    "extremes of a flattened image": lambda x, p: (
        *x.flatten(2).max(2),
        *x.flatten(1).min(-1, keepdim=True),
        x.transpose(1, 2).flatten(2).argmax(2),
    ),
    "pointwise convolution of a flattened image": lambda x, p: (
        F.conv1d(x.flatten(2), p(3, 4, 1), p(3)).unflatten(2, x.shape[2:]),
        F.conv2d(x.flatten(2)[:, None], p(2, 1, 3, 1)),
    ),
    "pooling by the shape": lambda x, p: (
        F.avg_pool2d(x, x.shape[2:]).flatten(1) @ p(4, 2),
        F.max_pool2d(x, (x.size(2), x.size(3)), stride=1),
        F.max_pool1d(x.sum(2), x.size(3)).squeeze(2),
        F.avg_pool1d(x.sum(3), x.size(2), stride=1),
    ),
    "attention over pixels": pixels,
    "lstm along rows": along_rows,
    "one dimension at a time": lambda x, p: (
        x.mean(2),
        x.amax(-1),
        x.std(3),
        x[:, :, -1],
        x.softmax(2),
    ),
    "pool one dimension": lambda x, p: (
        F.adaptive_avg_pool2d(x, (None, 1)),
        F.adaptive_max_pool2d(x, (2, None)),
    ),
    "rows and columns": lambda x, p: x.mean(2, keepdim=True).exp() / x.mean(3, keepdim=True).exp(),
    "transpose": lambda x, p: F.conv2d(x.transpose(2, 3), p(2, 4, 1, 3), stride=(2, 1)),
    "channels last": lambda x, p: F.conv2d(
        x.contiguous(memory_format=torch.channels_last).tanh(), p(2, 4, 3, 3)
    ),
    "pixel shuffle": lambda x, p: F.pixel_unshuffle(F.pixel_shuffle(x, 2)[..., 2:], 2),
    "patches": lambda x, p: F.unfold(x, 3, padding=1, stride=2),
    "bicubic": lambda x, p: F.interpolate(x, scale_factor=(2, 1.5), mode="bicubic"),
    "cat along the height": lambda x, p: torch.cat([x, x[:, :, 1:].cos()], 2),
}
