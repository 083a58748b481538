"""A Conformer and a ResNet, with the layers of torchaudio's and torchvision's and no masks."""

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


def conv_norm(inputs, outputs, size, stride=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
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
