"""Models of stock layers, with no masks. Three follow torchaudio's and torchvision's."""

import itertools

import torch
from torch import nn


class ConformerLayer(nn.Module):
    def __init__(self, width, heads, kernel):
        super().__init__()
        self.before, self.after = (
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.SiLU(),
                nn.Linear(4 * width, width),
            )
            for _ in range(2)
        )
        self.attention_norm, self.conv_norm, self.norm = (nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, heads)
        self.conv = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1),
            nn.GLU(dim=1),
            nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width),
            nn.BatchNorm1d(width),
            nn.SiLU(),
            nn.Conv1d(width, width, 1),
        )

    def forward(self, x):
        x = self.before(x) * 0.5 + x
        y = self.attention_norm(x)
        x = x + self.attention(y, y, y, need_weights=False)[0]
        x = x + self.conv(self.conv_norm(x.transpose(0, 1)).transpose(1, 2)).permute(2, 0, 1)
        return self.norm(self.after(x) * 0.5 + x)


class Conformer(nn.Module):
    """(N, T, width) to (N, T, width)."""

    def __init__(self, width, heads, layers, kernel=31):
        super().__init__()
        self.layers = nn.Sequential(*(ConformerLayer(width, heads, kernel) for _ in range(layers)))

    def forward(self, x):
        return self.layers(x.transpose(0, 1)).transpose(0, 1)


def conv_norm(inputs, outputs, size, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            conv_norm(inputs, width, 1),
            nn.ReLU(inplace=True),
            conv_norm(width, width, 3, stride),
            nn.ReLU(inplace=True),
            conv_norm(width, 4 * width, 1),
        )
        reshapes = stride != 1 or inputs != 4 * width
        self.shortcut = conv_norm(inputs, 4 * width, 1, stride) if reshapes else nn.Identity()

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return y.relu_()


class ResNet(nn.Sequential):
    """The defaults make ResNet-50."""

    def __init__(self, depths=(3, 4, 6, 3), width=64, classes=1000):
        layers, inputs = [conv_norm(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
                inputs = 4 * width << stage
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion):
        super().__init__()
        width = inputs * expansion
        self.body = nn.Sequential(
            *([conv_norm(inputs, width, 1), nn.ReLU6(True)] if expansion > 1 else []),
            conv_norm(width, width, 3, stride, groups=width),
            nn.ReLU6(True),
            conv_norm(width, outputs, 1),
        )
        self.skips = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + self.body(x) if self.skips else self.body(x)


class MobileNetV2(nn.Sequential):
    def __init__(self, classes=1000):
        layers, inputs = [conv_norm(3, 32, 3, 2), nn.ReLU6(True)], 32
        widths, depths = (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
        for width, depth, stride in zip(widths, depths, (1, 2, 2, 2, 1, 2, 1), strict=True):
            for block in range(depth):
                expansion = 1 if width == widths[0] else 6
                layers.append(InvertedResidual(inputs, width, 1 if block else stride, expansion))
                inputs = width
        layers += conv_norm(inputs, 1280, 1), nn.ReLU6(True), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        super().__init__(*layers, nn.Dropout(0.2), nn.Linear(1280, classes))


class Residual(nn.Module):
    """The block of a diffusion model's U-Net."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(
            nn.GroupNorm(32, inputs),
            nn.SiLU(),
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.GroupNorm(32, outputs),
            nn.SiLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class Level(nn.Module):
    """A block, the coarser levels at half the size, and a block on the results of both."""

    def __init__(self, inputs, width, *coarser):
        super().__init__()
        self.down, self.inner = Residual(inputs, width), Level(width, *coarser) if coarser else None
        self.up = Residual(width + sum(coarser[:1]), width)

    def forward(self, x):
        x = self.down(x)
        if self.inner is not None:
            coarse = self.inner(nn.functional.avg_pool2d(x, 2))
            x = torch.cat([x, nn.functional.interpolate(coarse, scale_factor=2)], 1)
        return self.up(x)


class UNet(nn.Sequential):
    def __init__(self, widths=(64, 128, 256)):
        first = widths[0]
        head = nn.GroupNorm(32, first), nn.SiLU(), nn.Conv2d(first, 3, 3, padding=1)
        super().__init__(nn.Conv2d(3, first, 3, padding=1), Level(first, *widths), *head)


class Conditioned(Residual):
    """With a scale and a shift from the time step, after the second norm."""

    def __init__(self, inputs, outputs, features):
        super().__init__(inputs, outputs)
        self.film = nn.Sequential(nn.SiLU(), nn.Linear(features, 2 * outputs))

    def forward(self, x, time):
        scale, shift = self.film(time)[:, :, None, None].chunk(2, 1)
        y = x
        for index, layer in enumerate(self.body):
            y = layer(y) * (1 + scale) + shift if index == 3 else layer(y)
        return y + self.shortcut(x)


class DiffusionUNet(nn.Module):
    """Images, and the embeddings of their time steps, to images."""

    def __init__(self, widths=(64, 128, 256), features=128):
        super().__init__()
        first, pairs = widths[0], list(itertools.pairwise(widths))
        self.stem = nn.Conv2d(3, first, 3, padding=1)
        self.down = nn.ModuleList(Conditioned(a, b, features) for a, b in [(first, first), *pairs])
        self.up = nn.ModuleList(Conditioned(a + b, a, features) for a, b in reversed(pairs))
        self.head = nn.Sequential(nn.GroupNorm(32, first), nn.SiLU(), nn.Conv2d(first, 3, 3, 1, 1))

    def forward(self, x, time):
        x, skips = self.down[0](self.stem(x), time), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(nn.functional.avg_pool2d(x, 2), time)
        for block in self.up:
            x = nn.functional.interpolate(x, scale_factor=2)
            x = block(torch.cat([skips.pop(), x], 1), time)
        return self.head(x)


class TransformerLayer(nn.Module):
    """Llama's: causal attention and a gated feed-forward, each after an RMS norm."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(inputs * width, outputs * width, bias=False)
            for inputs, outputs in ((1, 3), (1, 1), (1, 6), (3, 1))
        )

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        y = nn.functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        gate, value = self.up(self.feed_norm(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * value)


class Transformer(nn.Sequential):
    """(N, T, width) to (N, T, width)."""

    def __init__(self, width=512, heads=8, layers=4):
        super().__init__(
            *(TransformerLayer(width, heads) for _ in range(layers)), nn.RMSNorm(width)
        )
