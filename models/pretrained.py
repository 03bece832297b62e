"""The base class for models that are loaded with transformers."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn


class PretrainedModel(nn.Module):
    """A container, because ComfyUI sets `device` on a model that it manages, and transformers' models forbid that.

    `source` is a directory or a Hugging Face repository id, and `hub_options` are passed to `from_pretrained`. Remote
    code is never run. A checkpoint that lacks weights of `auto_class` raises `ValueError`, since transformers would
    initialize them randomly. `task_name` completes that error's message, "it is not a trained ...".
    """

    def __init__(self, auto_class: Any, source: Path | str, task_name: str, **hub_options: Any) -> None:
        super().__init__()
        self.network, loading_info = auto_class.from_pretrained(
            source, trust_remote_code=False, output_loading_info=True, **hub_options
        )
        if loading_info["missing_keys"]:
            raise ValueError(f"it is not a trained {task_name}")
        self._source = source
        self._preprocessor_options = {name: value for name, value in hub_options.items() if name != "use_safetensors"}

    def load_preprocessor(self, auto_class: Any) -> Any:
        """Load the tokenizer or image processor from the same source and revision as the network."""
        return auto_class.from_pretrained(self._source, trust_remote_code=False, **self._preprocessor_options)

    @property
    def has_softmax_head(self) -> bool:
        """Whether a classifier's config declares several labels that exclude each other."""
        config = self.network.config
        return config.num_labels > 1 and config.problem_type != "multi_label_classification"


def to_finite_cpu_tensor(output: Tensor, error_message: str) -> Tensor:
    """Return `output` in float32 on the CPU. Raise `RuntimeError(error_message)` if it contains NaN or Inf."""
    output = output.float().cpu()
    if not output.isfinite().all():
        raise RuntimeError(error_message)
    return output


def compute_probabilities(logits: Tensor, are_labels_exclusive: bool) -> Tensor:
    return logits.softmax(-1) if are_labels_exclusive else logits.sigmoid()
