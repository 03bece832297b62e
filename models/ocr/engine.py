"""The interface of an OCR engine, and its implementations for PP-OCR and EasyOCR."""

import unicodedata
from collections.abc import Iterable, Sequence
from io import BytesIO
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.functional import rgb_to_grayscale

from . import easyocr, onnx_file, ppocr

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def _load_weights_in_order(network: nn.Module, weights: Sequence[Tensor]) -> None:
    """Copy `weights` into the non-scalar parameters and buffers of `network`, in declaration order."""
    targets = [tensor for tensor in network.state_dict().values() if tensor.ndim]
    for target, source in zip(targets, weights, strict=True):
        target.copy_(source.reshape(target.shape))


def require_finite(probabilities: NDArray) -> NDArray:
    """Return `probabilities`, or raise on NaN or Inf. NaN is below every threshold, so the image would pass."""
    if not np.isfinite(probabilities.sum()):
        raise RuntimeError(
            "The OCR output contains NaN or Inf, so the image is unchecked. Restart ComfyUI, or choose another engine."
        )
    return probabilities


class OcrEngine(nn.Module):
    line_crop_height: ClassVar[int]
    kernel_threshold: ClassVar[float]
    # The margin by which a line exceeds its text kernel, in units of the kernel's area divided by its perimeter.
    unclip_ratio: ClassVar[float]

    def __init__(self, characters: Iterable[str]) -> None:
        super().__init__()
        # Class 0 is the CTC blank.
        self.alphabet = ["", *(unicodedata.normalize("NFKC", char) for char in characters)]
        # By class. The uppercase, lowercase and full-width forms of a letter have the same id.
        ids_by_letter: dict[str, int] = {}
        self.letter_ids = np.array(
            [ids_by_letter.setdefault(char.casefold(), len(ids_by_letter)) for char in self.alphabet]
        )

    def predict_kernels(self, tiles: Tensor) -> Tensor:
        """Return the (b, h, w) text kernel probabilities of (b, 3, h, w) RGB `tiles` in [0, 255]."""
        raise NotImplementedError

    def predict_logits(self, line_crops: Tensor) -> Tensor:
        """Return the (b, columns, classes) CTC logits of (b, 3, line_crop_height, w) RGB `line_crops` in [0, 255]."""
        raise NotImplementedError

    @property
    def parameter_device(self) -> torch.device:
        # Not named `device`, which ComfyUI assigns on the modules that it manages.
        return next(self.parameters()).device

    def _normalize_images(self, images: Tensor) -> Tensor:
        """Map `images` from [0, 255] to [-1, 1], on the device and in the dtype of the parameters."""
        weight = next(self.parameters())
        return (images.to(weight.device) / 127.5).sub_(1).to(weight.dtype, memory_format=torch.channels_last)


class PPOCR(OcrEngine):
    line_crop_height = 48
    kernel_threshold = 0.2
    unclip_ratio = 1.6

    def __init__(self, detector_data: bytes, recognizer_data: bytes) -> None:
        recognizer_weights, metadata = onnx_file.parse_model(recognizer_data)
        super().__init__([*metadata["character"].splitlines(), " "])
        self.detector = ppocr.Detector()
        self.recognizer = ppocr.Recognizer(len(self.alphabet))
        _load_weights_in_order(self.detector, onnx_file.parse_model(detector_data)[0])
        _load_weights_in_order(
            self.recognizer, [weight.T if weight.ndim == 2 else weight for weight in recognizer_weights]
        )
        # Both networks were trained on BGR, and receive RGB here.
        for input_conv in (self.detector.stem.input_conv, self.recognizer.stem.input_conv):
            input_conv.weight.data = input_conv.weight.data.flip(1)

    def predict_kernels(self, tiles: Tensor) -> Tensor:
        return self.detector(self._normalize_images(tiles))

    def predict_logits(self, line_crops: Tensor) -> Tensor:
        return self.recognizer(self._normalize_images(line_crops))


class EasyOCR(OcrEngine):
    line_crop_height = 64
    kernel_threshold = 0.35
    unclip_ratio = 0.8

    def __init__(self, detector_data: bytes, recognizer_data: bytes) -> None:
        super().__init__(easyocr.CHARACTERS)
        self.detector = easyocr.Detector()
        self.recognizer = easyocr.Recognizer()
        for network, data in ((self.detector, detector_data), (self.recognizer, recognizer_data)):
            state_dict = torch.load(BytesIO(data), map_location="cpu", weights_only=True)
            _load_weights_in_order(network, [weight for weight in state_dict.values() if weight.ndim])

    def predict_kernels(self, tiles: Tensor) -> Tensor:
        normalized = self._normalize_images(tiles)
        mean, std = normalized.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
        scores = self.detector((normalized / 2 + 0.5 - mean) / std).amax(dim=1, keepdim=True)
        return functional.interpolate(scores, scale_factor=2)[:, 0]

    def predict_logits(self, line_crops: Tensor) -> Tensor:
        return self.recognizer(self._normalize_images(rgb_to_grayscale(line_crops)))
