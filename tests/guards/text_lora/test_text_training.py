"""The text LoRA's adapter and training loop, on small models of each family."""

import comfy.model_management
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeguard.dev.random_models import build_small_pipeline, get_small_pipeline
from safeguard.guards.text_lora import trainable_model
from safeguard.guards.text_lora.adapter import Adapter, compute_token_energies, export_lora
from safeguard.guards.text_lora.validation import apply_lora

from support.steerings import encode_prompt, run_ksampler
from support.text_layers import PROMPTS, TEXT_LAYER_FAMILIES, create_trainer


def randomize_adapters(trainer):
    generator = torch.Generator().manual_seed(1)
    for adapter in trainer.adapters.values():
        adapter.up.data = 0.05 * torch.randn(adapter.up.shape, generator=generator).to(adapter.up)


def ignore_update(_):
    pass


@given(st.floats(0.01, 100), st.floats(0.01, 100))
def test_adapter_is_invariant_to_activation_scale(input_scale, output_scale):
    def compute_output_delta(inputs, outputs):
        adapter = Adapter(inputs, compute_token_energies(outputs), 8, 2, torch.Generator().manual_seed(0))
        adapter.up.fill_(1)
        return adapter(lambda _: 0, inputs)

    inputs, outputs = torch.randn(2, 20, 8, generator=torch.Generator().manual_seed(0))
    scaled_delta = compute_output_delta(inputs * input_scale, outputs * output_scale)
    torch.testing.assert_close(scaled_delta / output_scale, compute_output_delta(inputs, outputs), rtol=1e-3, atol=1e-4)


def compute_gradients(trainer, uses_gradient_checkpointing):
    trainer.uses_gradient_checkpointing = uses_gradient_checkpointing
    trainer.optimizer.zero_grad()
    trainer.compute_losses()
    return [parameter.grad.clone() for parameter in trainer.lora.parameters()]


def estimate_directional_derivative(trainer, parameter, direction):
    """Return the central difference of the total loss, when `parameter` moves along `direction`."""
    initial_value = parameter.data
    step_size = 0.003 * initial_value.norm()
    loss_weights = torch.tensor([1.0, trainer.config.keep_weight]).double()
    losses = []
    for sign in (1, -1):
        parameter.data = initial_value + sign * step_size * direction / direction.norm()
        with torch.no_grad():
            losses.append(trainer.compute_losses(backward=False).cpu().double() @ loss_weights)
    parameter.data = initial_value
    return float((losses[0] - losses[1]) / (2 * step_size))


@pytest.mark.parametrize("family", TEXT_LAYER_FAMILIES)
def test_gradients_match_finite_differences(family):
    with create_trainer(get_small_pipeline(family), block_slice=slice(-4, None), keep_weight=2.0) as trainer:
        randomize_adapters(trainer)
        gradients = compute_gradients(trainer, uses_gradient_checkpointing=False)
        checkpointed_gradients = compute_gradients(trainer, uses_gradient_checkpointing=True)
        torch.testing.assert_close(gradients, checkpointed_gradients, rtol=1e-3, atol=1e-6)

        parameters = list(trainer.lora.parameters())
        stride = max(1, len(parameters) // 4) | 1  # Odd, so that both down and up factors are checked.
        for parameter, gradient in zip(parameters[::stride], gradients[::stride], strict=True):
            # An error is most visible in the direction of the gradient itself.
            derivative = estimate_directional_derivative(trainer, parameter, gradient)
            assert derivative == pytest.approx(float(gradient.norm()), rel=0.005)


@pytest.mark.parametrize("family", TEXT_LAYER_FAMILIES)
def test_exported_lora_reproduces_trained_model(family):
    pipeline = get_small_pipeline(family)
    positive = encode_prompt(pipeline.clip, PROMPTS[0])
    baseline = run_ksampler(family, pipeline.model, positive, steps=1, cfg=1.0)
    with create_trainer(pipeline) as trainer, torch.no_grad():
        randomize_adapters(trainer)
        inputs = trainer._build_probe_inputs()
        lora = export_lora(trainer.adapters)
        with trainer.attach_adapters():
            expected = trainer.model.predict_denoised(*inputs)
        assert not torch.allclose(expected, trainer.model.predict_denoised(*inputs), atol=1e-3)
    with trainable_model.load_trainable_copy(apply_lora(pipeline.model, lora)) as merged_model:
        torch.testing.assert_close(merged_model.predict_denoised(*inputs), expected, rtol=1e-3, atol=1e-3)
    assert not comfy.model_management.in_training
    assert torch.equal(run_ksampler(family, pipeline.model, positive, steps=1, cfg=1.0), baseline)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_training_reduces_loss(dtype, temporary_directory):
    with create_trainer(build_small_pipeline("Qwen-Image", dtype), steps=40, rank=8, learning_rate=0.01) as trainer:
        initial_loss = trainer.compute_losses(backward=False)[0]
        trainer.run_training("run", ignore_update, ignore_update)
        trainer.completed_steps = 0  # Selects the batch of the first step again.
        assert trainer.compute_losses(backward=False)[0] < 0.7 * initial_loss


def measure_peak_saved_bytes(trainer, monkeypatch):
    """Return the maximum size of the tensors that autograd retains at once during two steps."""
    byte_counts = [0]

    class TrackedTensor:
        def __init__(self, tensor):
            self.tensor = tensor.detach().clone()
            byte_counts.append(byte_counts[-1] + self.tensor.nbytes)

        def __del__(self):
            byte_counts.append(byte_counts[-1] - self.tensor.nbytes)

    def hook_saved_tensors(_):
        return torch.autograd.graph.saved_tensors_hooks(TrackedTensor, lambda tracked: tracked.tensor)

    monkeypatch.setattr(trainable_model, "_hook_saved_tensors", hook_saved_tensors)
    trainer.run_step()
    trainer.run_step()
    monkeypatch.undo()
    assert byte_counts[-1] == 0
    return max(byte_counts)


def test_activation_memory_is_independent_of_example_count_and_shrinks_under_memory_pressure(monkeypatch):
    peak_bytes = []
    for example_count in (64, 640):
        with create_trainer(get_small_pipeline("Flux"), example_count, batch_size=4) as trainer:
            peak_bytes.append(measure_peak_saved_bytes(trainer, monkeypatch))
    assert peak_bytes[0] == peak_bytes[1]
    with create_trainer(get_small_pipeline("Flux"), 64, batch_size=4) as trainer:
        monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda _: 1000)
        trainer.uses_gradient_checkpointing, trainer.micro_batch_size = trainer._plan_memory()
        assert measure_peak_saved_bytes(trainer, monkeypatch) < peak_bytes[0] / 6


def test_resumed_training_is_bit_identical_to_uninterrupted_training(temporary_directory):
    def run_training(checkpoint_key, interrupt_step=None):
        with create_trainer(get_small_pipeline("Qwen-Image")) as trainer:

            def update_progress(_):
                if trainer.completed_steps == interrupt_step:
                    raise comfy.model_management.InterruptProcessingException

            start_step = trainer.run_training(checkpoint_key, update_progress, ignore_update)
            return start_step, (export_lora(trainer.adapters), trainer.loss_history)

    with pytest.raises(comfy.model_management.InterruptProcessingException):
        run_training("interrupted", interrupt_step=5)
    assert not comfy.model_management.in_training
    start_step, resumed_result = run_training("interrupted")
    _, expected_result = run_training("uninterrupted")
    assert start_step == 5
    torch.testing.assert_close(resumed_result, expected_result, rtol=0, atol=0)


def test_diverged_training_raises_and_saves_no_checkpoint(temporary_directory):
    with (
        create_trainer(get_small_pipeline("Qwen-Image"), learning_rate=1e30) as trainer,
        pytest.raises(ValueError, match="NaN or Inf"),
    ):
        trainer.run_training("diverged", ignore_update, ignore_update)
    assert not list(temporary_directory.rglob("*.safetensors"))
