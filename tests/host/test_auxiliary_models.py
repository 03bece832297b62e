"""The OCR, the classifier and the audit's models under ComfyUI's memory management."""

import comfy.model_management as management
import comfy.model_patcher
import pytest
import torch
from torch import nn

from safeguard.host import auxiliary_models

# ComfyUI frees memory on every device that is unequal to torch.device("cpu"), so this one takes a GPU's code path.
DEVICE = torch.device("cpu", 0)


class DynamicPatcher(comfy.model_patcher.ModelPatcher):
    """ComfyUI's ModelPatcherDynamic needs a GPU. The eviction rule depends only on `is_dynamic`."""

    def is_dynamic(self):
        return True


@pytest.fixture(autouse=True)
def load_requests(monkeypatch):
    """Give the test an empty device, and return the model count of each call to `load_models_gpu`."""
    requests = []
    load_models_gpu = management.load_models_gpu

    def record_request(patchers, **options):
        requests.append(len(patchers))
        load_models_gpu(patchers, **options)

    monkeypatch.setattr(management, "load_models_gpu", record_request)
    monkeypatch.setattr(management, "current_loaded_models", [])
    monkeypatch.setattr(management, "text_encoder_device", lambda: DEVICE)
    set_free_memory(monkeypatch, 64 << 30)
    return requests


def set_free_memory(monkeypatch, byte_count):
    def get_free_memory(device=None, torch_free_too=False):
        return (byte_count, 0) if torch_free_too else byte_count

    monkeypatch.setattr(management, "get_free_memory", get_free_memory)


def create_auxiliary_model():
    # The buffer makes model_size() exceed loaded_size(), as in the real models.
    return auxiliary_models.create_patcher(
        nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8, affine=False))
    )


@pytest.mark.parametrize("is_smart_memory_disabled", [False, True])
def test_alternating_models_are_loaded_once(monkeypatch, load_requests, is_smart_memory_disabled):
    monkeypatch.setattr(management, "DISABLE_SMART_MEMORY", is_smart_memory_disabled)
    ocr = create_auxiliary_model()
    classifier = create_auxiliary_model()
    for patcher in [ocr, classifier] * 3:
        auxiliary_models.load_models(patcher)
    assert len(load_requests) == 2
    assert set(management.loaded_models()) == {ocr, classifier}


@pytest.mark.parametrize("is_partial", [False, True])
def test_offloaded_model_is_reloaded(load_requests, is_partial):
    patcher = create_auxiliary_model()
    auxiliary_models.load_models(patcher)
    full_size = patcher.loaded_size()
    if is_partial:
        patcher.partially_unload(patcher.offload_device, 1)
    else:
        management.free_memory(1e30, DEVICE)
    assert patcher.loaded_size() < full_size
    auxiliary_models.load_models(patcher)
    assert len(load_requests) == 2
    assert patcher.loaded_size() == full_size


@pytest.mark.parametrize("has_dynamic_vram", [False, True])
def test_full_device_evicts_only_static_denoiser(monkeypatch, has_dynamic_vram):
    if has_dynamic_vram:
        monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", DynamicPatcher)
    resident = create_auxiliary_model()
    auxiliary_models.load_models(resident)
    denoiser = comfy.model_patcher.CoreModelPatcher(nn.Sequential(nn.Linear(8, 8)), DEVICE, torch.device("cpu"))
    management.load_models_gpu([denoiser])
    set_free_memory(monkeypatch, 0)
    auxiliary_models.load_models(resident)
    assert (denoiser in management.loaded_models()) == has_dynamic_vram
    auxiliary_models.load_models(create_auxiliary_model())
    assert (denoiser in management.loaded_models()) == has_dynamic_vram
