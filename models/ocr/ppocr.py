"""PP-OCRv6's small detector and recognizer.

Weights are loaded by position, so the layers must be declared in the order in which the published graphs use them.
"""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

Stride = int | tuple[int, int]


def _build_depthwise_conv(channels: int, kernel_size: int, stride: Stride = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, kernel_size, stride, kernel_size // 2, groups=channels)


class _SqueezeExcitation(nn.Module):
    """Scales each channel by `offset` plus a hard sigmoid, with `slope`, of an MLP on the channel means."""

    def __init__(self, channels: int, slope: float = 1 / 6, offset: int = 0) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(channels, channels // 4), nn.ReLU(), nn.Linear(channels // 4, channels))
        self.slope = slope
        self.offset = offset

    def forward(self, x: Tensor) -> Tensor:
        means = functional.avg_pool2d(x, x.shape[2:]).flatten(1)
        scales = (self.gate(means) * self.slope + 0.5).clamp_(0, 1).add_(self.offset)
        return x.mul_(scales[..., None, None])


class _Stem(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.input_conv = nn.Conv2d(3, channels, 3, 2, 1)
        self.reduce_conv = nn.Conv2d(channels, channels // 2, 2, padding=1)
        self.expand_conv = nn.Conv2d(channels // 2, channels, 2, padding=1)
        self.merge_conv = nn.Conv2d(2 * channels, channels, 3, 2, 1)
        self.output_conv = nn.Conv2d(channels, 2 * channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.input_conv(x).relu_()
        # The 2x2 layers pad only at the bottom and on the right.
        branch = self.reduce_conv(x).relu_()[..., 1:, 1:]
        branch = self.expand_conv(branch).relu_()[..., 1:, 1:]
        padded = functional.pad(x, (0, 1, 0, 1))
        row_maxima = torch.maximum(padded[..., 1:, :], padded[..., :-1, :])
        pooled = torch.maximum(row_maxima[..., 1:], row_maxima[..., :-1])
        merged = self.merge_conv(torch.cat([pooled, branch], dim=1)).relu_()
        return self.output_conv(merged).relu_()


class _Block(nn.Module):
    """A depthwise convolution and a pointwise MLP. With a stride, it doubles the channels and has no residual."""

    def __init__(self, channels: int, use_excitation: bool = False, stride: Stride = 1) -> None:
        super().__init__()
        self.has_residual = stride == 1
        self.spatial_mixer = nn.Sequential(_build_depthwise_conv(channels, 3, stride))
        if use_excitation:
            self.spatial_mixer.append(_SqueezeExcitation(channels))
        out_channels = channels if self.has_residual else 2 * channels
        self.channel_mixer = nn.Sequential(
            nn.Conv2d(channels, 2 * channels, 1), nn.GELU(), nn.Conv2d(2 * channels, out_channels, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.spatial_mixer(x)
        return self.channel_mixer(x).add_(x) if self.has_residual else self.channel_mixer(x)


def _build_stage(channels: int, excitation_flags: Sequence[bool], stride: Stride) -> nn.Sequential:
    """Return a strided block that doubles its input to `channels`, then one block per entry of `excitation_flags`."""
    stage = nn.Sequential(_Block(channels // 2, stride=stride))
    for use_excitation in excitation_flags:
        stage.append(_Block(channels, use_excitation))
    return stage


def _upsample_nearest(x: Tensor, factor: int) -> Tensor:
    return functional.interpolate(x, scale_factor=factor)


class Detector(nn.Module):
    """Maps BGR in [-1, 1], with a height and width divisible by 32, to each pixel's text kernel probability."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _Stem(24)
        self.stages = nn.ModuleList(
            [
                nn.Sequential(_Block(48, use_excitation=True), _Block(48)),
                _build_stage(96, [True, False], 2),
                _build_stage(192, [True, False] * 2, 2),
                _build_stage(384, [True, False], 2),
            ]
        )
        self.lateral_convs = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, 96, 1, bias=False), _SqueezeExcitation(96, 0.2, 1))
            for channels in (384, 192, 96, 48)
        )
        self.output_convs = nn.ModuleList(
            nn.Sequential(
                _build_depthwise_conv(96, 7), nn.Conv2d(96, 24, 1, bias=False), _SqueezeExcitation(24, 0.2, 1)
            )
            for _ in range(4)
        )
        self.head = nn.Sequential(
            nn.Conv2d(96, 24, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(24, 24, 2, 2),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(24, 1, 2, 2),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        levels: list[Tensor] = []  # The feature pyramid, coarsest level first.
        for lateral_conv, feature in zip(self.lateral_convs, reversed(features), strict=True):
            level = lateral_conv(feature)
            if levels:
                level.add_(_upsample_nearest(levels[-1], 2))
            levels.append(level)
        outputs = [_upsample_nearest(self.output_convs[index](level), 8 >> index) for index, level in enumerate(levels)]
        return self.head(torch.cat(outputs, dim=1))[:, 0].sigmoid()


class _TransformerBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 3 * channels))
        self.projection = nn.Linear(channels, channels)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels), nn.Linear(channels, 2 * channels), nn.SiLU(), nn.Linear(2 * channels, channels)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = rearrange(self.qkv(x), "b t (three heads d) -> three b heads t d", three=3, heads=8)
        attended = functional.scaled_dot_product_attention(query, key, value)
        x = x + self.projection(rearrange(attended, "b heads t d -> b t (heads d)"))
        return x + self.mlp(x)


def _append_norm_and_silu(convolution: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.SiLU())


class Recognizer(nn.Module):
    """Maps BGR line crops in [-1, 1], 48 pixels high, to CTC logits for every 8 pixels of their width."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.stem = _Stem(48)
        self.backbone = nn.Sequential(
            _Block(96, use_excitation=True),
            _Block(96),
            _Block(96),
            _build_stage(192, [True, False] * 3, (2, 1)),
            _build_stage(384, [True, False], (2, 1)),
            nn.AvgPool2d((3, 2)),
        )
        self.skip_conv = _append_norm_and_silu(nn.Conv2d(384, 120, 1, bias=False))
        self.reduce_conv = _append_norm_and_silu(nn.Conv2d(384, 120, 1, bias=False))
        self.local_conv = _append_norm_and_silu(nn.Conv2d(120, 120, (1, 7), padding=(0, 3), groups=120, bias=False))
        self.transformer = nn.Sequential(_TransformerBlock(120), _TransformerBlock(120), nn.LayerNorm(120, eps=1e-6))
        self.head = nn.Linear(120, class_count)

    def forward(self, x: Tensor) -> Tensor:
        features = self.backbone(self.stem(x))
        reduced = self.reduce_conv(features)
        columns = rearrange(reduced + self.local_conv(reduced), "b c 1 t -> b t c")
        skip = rearrange(self.skip_conv(features), "b c 1 t -> b t c")
        return self.head(self.transformer(columns) + skip)
