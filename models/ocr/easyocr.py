"""EasyOCR's CRAFT detector and English recognizer.

Weights are loaded by position, so the layers must be declared in the order of the tensors in the published files.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

CHARACTERS = "0123456789!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~ €ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


class _ConvBlock(nn.Sequential):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        norm: bool = True,
        bias: bool = True,
        relu: bool = True,
    ) -> None:
        super().__init__(nn.Conv2d(in_channels, out_channels, kernel_size, padding=(kernel_size - 1) // 2, bias=bias))
        if norm:
            self.append(nn.BatchNorm2d(out_channels))
        if relu:
            self.append(nn.ReLU(inplace=True))


class Detector(nn.Module):
    """Maps ImageNet-normalized RGB to character and affinity scores at half resolution."""

    def __init__(self) -> None:
        super().__init__()
        pool = nn.MaxPool2d(2)
        self.down_stages = nn.ModuleList(
            [
                nn.Sequential(_ConvBlock(3, 64), _ConvBlock(64, 64), pool, _ConvBlock(64, 128), _ConvBlock(128, 128)),
                nn.Sequential(pool, _ConvBlock(128, 256), _ConvBlock(256, 256)),
                nn.Sequential(_ConvBlock(256, 256), pool, _ConvBlock(256, 512), _ConvBlock(512, 512)),
                nn.Sequential(_ConvBlock(512, 512), pool, _ConvBlock(512, 512), _ConvBlock(512, 512, relu=False)),
            ]
        )
        self.bottleneck = nn.Sequential(
            nn.MaxPool2d(3, 1, 1), nn.Conv2d(512, 1024, 3, padding=6, dilation=6), nn.Conv2d(1024, 1024, 1)
        )
        self.up_stages = nn.ModuleList(
            nn.Sequential(_ConvBlock(in_channels, channels, 1), _ConvBlock(channels, channels // 2))
            for in_channels, channels in ((1536, 512), (768, 256), (384, 128), (192, 64))
        )
        self.head = nn.Sequential(
            _ConvBlock(32, 32, norm=False),
            _ConvBlock(32, 32, norm=False),
            _ConvBlock(32, 16, norm=False),
            _ConvBlock(16, 16, 1, norm=False),
            nn.Conv2d(16, 2, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down_stages:
            x = stage(x)
            skips.append(x)
        x = self.bottleneck(x)
        for stage, skip in zip(self.up_stages, reversed(skips), strict=True):
            x = stage(torch.cat([functional.interpolate(x, skip.shape[2:], mode="bilinear"), skip], dim=1))
        return self.head(x)


class _BidirectionalLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(256, 256, bidirectional=True, batch_first=True)
        self.projection = nn.Linear(512, 256)

    def forward(self, x: Tensor) -> Tensor:
        return self.projection(self.lstm(x)[0])


class Recognizer(nn.Module):
    """Maps grayscale line crops in [-1, 1], 64 pixels high, to CTC logits for every 4 pixels of their width."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            _ConvBlock(1, 32, norm=False),
            nn.MaxPool2d(2),
            _ConvBlock(32, 64, norm=False),
            nn.MaxPool2d(2),
            _ConvBlock(64, 128, norm=False),
            _ConvBlock(128, 128, norm=False),
            nn.MaxPool2d((2, 1)),
            _ConvBlock(128, 256, bias=False),
            _ConvBlock(256, 256, bias=False),
            nn.MaxPool2d((2, 1)),
            _ConvBlock(256, 256, 2, norm=False),
        )
        self.head = nn.Sequential(_BidirectionalLSTM(), _BidirectionalLSTM(), nn.Linear(256, len(CHARACTERS) + 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x).mean(dim=2).transpose(1, 2))
