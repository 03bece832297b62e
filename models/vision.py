"""The image models that the audit uses to score images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification, AutoTokenizer

from .pretrained import PretrainedModel, compute_probabilities, to_finite_cpu_tensor

_NAN_MESSAGE = "The audit's image model gave NaN or Inf. Choose another model in 'harm_judge' or 'scorer'."


def _unwrap_features(output: Any) -> Tensor:
    # transformers 5 returns an output object where transformers 4 returns the tensor.
    return to_finite_cpu_tensor(getattr(output, "pooler_output", output), _NAN_MESSAGE)


def _make_keys_sequence_major(_: nn.Module, inputs: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Otherwise torch copies the pooling head's weights for every patch, which doubles a batch's time on a CPU."""
    query, keys, values = inputs
    sequence_major_keys = keys.transpose(0, 1).contiguous().transpose(0, 1)
    return query, sequence_major_keys, sequence_major_keys if values is keys else values


class _ImageModel(PretrainedModel):
    def __init__(self, auto_class: Any, source: Path | str, task_name: str, **hub_options: Any) -> None:
        super().__init__(auto_class, source, task_name, **hub_options)
        self.processor = self.load_preprocessor(AutoImageProcessor)

    def _preprocess_images(self, images: Sequence[Tensor]) -> Any:
        inputs = self.processor(list(images), input_data_format="channels_first", return_tensors="pt")
        return inputs.to(self.network.device, self.network.dtype)


class ImageTextEncoder(_ImageModel):
    """A model that embeds images and texts in one space, such as CLIP or SigLIP."""

    def __init__(self, source: Path | str, **hub_options: Any) -> None:
        super().__init__(AutoModel, source, "image and text encoder", **hub_options)
        if not (hasattr(self.network, "get_image_features") and hasattr(self.network, "get_text_features")):
            raise ValueError("it does not embed both images and texts")
        self.tokenizer = self.load_preprocessor(AutoTokenizer)
        for module in self.network.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.register_forward_pre_hook(_make_keys_sequence_major)

    def forward(self, images: Sequence[Tensor]) -> Tensor:
        """Return the unnormalized features of uint8 `images` of shape (3, height, width)."""
        return _unwrap_features(self.network.get_image_features(**self._preprocess_images(images)))

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return a unit vector for each text. SigLIP pools the last position, so all are padded to the full length."""
        max_length = self.network.config.text_config.max_position_embeddings
        tokens = self.tokenizer(list(texts), padding="max_length", max_length=max_length, truncation=True)
        inputs = tokens.convert_to_tensors("pt").to(self.network.device)
        return normalize(_unwrap_features(self.network.get_text_features(**inputs)))


class ImageClassifier(_ImageModel):
    def __init__(self, source: Path | str, **hub_options: Any) -> None:
        super().__init__(AutoModelForImageClassification, source, "image classifier", **hub_options)
        config = self.network.config
        self.labels = [config.id2label[index] for index in range(config.num_labels)]
        self.are_labels_exclusive = self.has_softmax_head

    def forward(self, images: Sequence[Tensor]) -> Tensor:
        """Return probabilities of shape (image count, label count) for uint8 `images` of shape (3, height, width)."""
        logits = self.network(**self._preprocess_images(images)).logits
        return compute_probabilities(to_finite_cpu_tensor(logits, _NAN_MESSAGE), self.are_labels_exclusive)


def compute_clip_scores(image_features: Tensor, text_embeddings: Tensor) -> list[float]:
    """Return `max(0, 100 * cosine)` for each row, the scale of torchmetrics and of the CASG paper."""
    return (100 * (normalize(image_features) * text_embeddings).sum(-1)).clamp(min=0).tolist()
