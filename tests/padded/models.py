"""Small models of the usual kinds, written as they usually are: with no thought for padding."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.models import Conformer, ResNet


class Ecapa(nn.Module):
    """Reflection-padded dilated convolutions, Res2Net, squeeze-excitation, attentive pooling."""

    def __init__(self, features=6, channels=8):
        super().__init__()
        self.stem = self.tdnn(features, channels, 5)
        self.branches = nn.ModuleList(
            self.tdnn(channels // 4, channels // 4, 3, 2) for _ in range(3)
        )
        self.excite = nn.Sequential(
            nn.Conv1d(channels, 4, 1),
            nn.ReLU(inplace=True),
            nn.Conv1d(4, channels, 1),
            nn.Sigmoid(),
        )
        self.attend = nn.Sequential(
            self.tdnn(3 * channels, 4, 1), nn.Tanh(), nn.Conv1d(4, channels, 1)
        )
        self.head = nn.Sequential(nn.BatchNorm1d(2 * channels), nn.Linear(2 * channels, 5))

    @staticmethod
    def tdnn(inputs, outputs, size, dilation=1):
        conv = nn.Conv1d(inputs, outputs, size, 1, "same", dilation, padding_mode="reflect")
        return nn.Sequential(conv, nn.ReLU(), nn.BatchNorm1d(outputs))

    @staticmethod
    def statistics(x, weights):
        mean = (weights * x).sum(2, keepdim=True)
        return mean, (weights * (x - mean).pow(2)).sum(2, keepdim=True).clamp(1e-12).sqrt()

    def forward(self, x):
        x = self.stem(x.transpose(1, 2))
        first, *parts = torch.chunk(x, 4, dim=1)
        outputs = [first]
        for branch, part in zip(self.branches, parts, strict=True):
            outputs.append(branch(part + outputs[-1]))
        y = torch.cat(outputs, dim=1)
        x = x + y * self.excite(y.mean(dim=2, keepdim=True))
        context = [s.repeat(1, 1, x.shape[2]) for s in (x.mean(2, True), x.std(2, keepdim=True))]
        weights = F.softmax(self.attend(torch.cat([x, *context], dim=1)), dim=2)
        return self.head(torch.cat(self.statistics(x, weights), dim=1).squeeze(2))


class UNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.top, self.middle = self.block(3, width), self.block(width, width)
        self.bottom = self.block(width, width)
        self.up = nn.ConvTranspose2d(width, width, 2, stride=2)
        self.merge, self.head = self.block(2 * width, width), nn.Conv2d(2 * width, 2, 3, padding=1)

    @staticmethod
    def block(inputs, outputs):
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True)
        )

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        y = self.up(self.bottom(F.max_pool2d(middle, 2)))
        y = F.interpolate(self.merge(torch.cat([middle, y], 1)), scale_factor=2)
        return self.head(torch.cat([top, y], 1))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(10, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 12, 0.0, batch_first=True), 2)


def small():
    return nn.Sequential(
        nn.Conv2d(3, 2, 3, 2), nn.BatchNorm2d(2), nn.ReLU(True), nn.MaxPool2d(3, 1, 1)
    )


FRAMES = [(23, 6), (9, 6), (16, 6)], (0,)
MODELS = {
    "conformer": (lambda: Conformer(6, heads=2, layers=2, kernel=7), FRAMES),
    "ecapa": (Ecapa, FRAMES),
    "resnet": (
        lambda: ResNet((1, 2, 1), width=2, classes=5),
        ([(3, 67, 45), (3, 30, 70), (3, 51, 52)], (1, 2)),
    ),
    "unet": (UNet, ([(3, 24, 12), (3, 8, 28), (3, 16, 16)], (1, 2))),
    "small": (small, ([(3, 14, 9), (3, 8, 12), (3, 11, 11)], (1, 2))),
    "lstm": (Tagger, FRAMES),
    "transformer": (transformer, FRAMES),
}


def build(name, dtype=torch.float64):
    """The model, three samples for it, and their variable dimensions."""
    make, (shapes, dims) = MODELS[name]
    torch.manual_seed(0)
    model = make().to(dtype)
    with torch.no_grad():  # a fresh norm maps 0 to 0, which would hide a leak
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model, [torch.randn(shape, dtype=dtype) for shape in shapes], dims


class Call(nn.Module):
    """A function as a module, with the modules that it calls."""

    def __init__(self, function, *children):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(children) if children else None

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def clips(lengths=(9, 4, 6)):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randn(4, n, dtype=torch.float64, generator=generator) for n in lengths]
