from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy.weight_adapter import LoRAAdapter
from torch import nn

from safeguard.host import fingerprints


@dataclass
class Config:
    value: Any


def create_patcher():
    model = nn.Linear(4, 2, bias=False)
    model.weight.data = torch.arange(8.0).view(2, 4)
    return ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def create_patched_patcher(scale=1.0):
    """Return a patcher with a LoRA, a diff with an offset and a function, a model merge and a weight multiplier."""
    patcher = create_patcher()
    adapter = LoRAAdapter({"key"}, (torch.full((2, 1), scale), torch.ones(1, 4), 1.0, None, None, None))
    patcher.add_patches({"weight": adapter}, 0.5)
    patcher.add_patches({("weight", (0, 0, 1), torch.neg): ("diff", (torch.ones(1, 4), {"dtype": torch.float16}))})
    patcher.add_patches(create_patcher().get_key_patches(), 0.25, 0.75)
    patcher.add_patches({"weight": (None,)}, 0.0, 2.0)
    return patcher


def test_digests_are_stable():
    """Digests are part of the names of stored files."""
    config = [Config({"a": (1, 2.5, True, None, "text")}), torch.arange(4.0)]
    assert fingerprints.fingerprint_config(config) == "457b20289327acec"
    assert fingerprints.compute_digest([1, None, {"a": (2.5, "text")}, torch.ones(2)]) == "3e6537aeffd89644"
    assert fingerprints.compute_digest("name", create_patched_patcher(), create_patcher()) == "37c49270798b928b"


@pytest.mark.parametrize(
    "value", [object(), {1}, Path("file"), b"bytes", len], ids=["object", "set", "path", "bytes", "function"]
)
def test_unsupported_config_type_raises(value):
    with pytest.raises(TypeError, match=f"type {type(value).__qualname__}"):
        fingerprints.fingerprint_config([Config({"nested": value})])
    with pytest.raises(TypeError, match=f"type {type(value).__qualname__}"):
        fingerprints.compute_digest([{"nested": value}])


def test_digest_depends_on_patches_unless_excluded():
    patchers = [create_patcher(), create_patched_patcher(), create_patched_patcher(scale=2.0)]
    assert len({fingerprints.compute_digest("", patcher) for patcher in patchers}) == 3
    assert len({fingerprints.compute_digest("", patcher, include_patches=False) for patcher in patchers}) == 1
