"""Propagation of source texts through tokens and embeddings."""

import copy
import io
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeguard.dev import random_models
from safeguard.host import prompt_tracing
from safeguard.host.prompt_tracing import PromptSource, get_tensor_sources
from safeguard.policy import host_patches
from safeguard.policy.execution_state import ExecutionState
from safeguard.policy.hooks import text_encoders

PROMPT = 'a cat above "hello"'
TEXT_TARGETS = [target for target in host_patches.TARGETS.values() if target.module in ("comfy.sd", "comfy.sd1_clip")]


def create_traced_tensor(text):
    tensor = torch.ones(2, 3)
    prompt_tracing.trace_tensors(tensor, [PromptSource(text, clip=None)])
    return tensor


def get_texts(value):
    return [source.text for source in get_tensor_sources(value)]


def assign_row(first, second):
    result = first.clone()
    result[0] = second[1]
    return result


BINARY_OPERATIONS = (
    torch.add,
    assign_row,
    lambda first, second: torch.lerp(first, end=second, weight=0.5),
    lambda first, second: torch.cat([first, second])[1:3],
    lambda first, second: first.clone().mul_(second),
    lambda first, second: copy.deepcopy([first, second])[0] - second.double().to(first),
)


@given(st.lists(st.tuples(st.sampled_from(BINARY_OPERATIONS), st.integers(), st.integers()), max_size=10))
def test_result_has_exactly_operand_sources(steps):
    values = [(create_traced_tensor(text), [text]) for text in "abc"] + [(torch.ones(2, 3), [])]
    for operation, first_index, second_index in steps:
        first, first_texts = values[first_index % len(values)]
        second, second_texts = values[second_index % len(values)]
        values.append((operation(first, second), list(dict.fromkeys(first_texts + second_texts))))
    assert [get_texts(tensor) for tensor, _ in values] == [texts for _, texts in values]


def test_observer_receives_sources_and_result_is_untraced():
    traced = create_traced_tensor("a")
    observed = []
    with prompt_tracing.observe_tensors(observed.extend):
        assert traced.shape == (2, 3)
        assert not observed
        result = traced * 2
    assert type(result) is torch.Tensor
    assert [source.text for source in observed] == ["a"]


def test_saved_tensor_loads_untraced():
    buffer = io.BytesIO()
    torch.save(create_traced_tensor("a"), buffer)
    buffer.seek(0)
    assert torch.load(buffer, weights_only=True).tolist() == [[1.0] * 3] * 2


@pytest.fixture
def install_text_hooks(monkeypatch):
    for target in TEXT_TARGETS:
        owner = target.get_owner(None)
        monkeypatch.setattr(owner, target.attribute, getattr(owner, target.attribute))
    prompts = SimpleNamespace(prepare_text=lambda _node, text, clip, _other_texts: (text, PromptSource(text, clip)))
    return lambda: text_encoders.install_hooks(
        None, SimpleNamespace(prompts=prompts, patch_clip=lambda clip: clip), ExecutionState()
    )


@pytest.mark.parametrize("family", random_models.SPECS)
def test_conditioning_is_traced_and_unchanged(install_text_hooks, family):
    clip = random_models.get_small_pipeline(family).clip
    ((expected, _),) = clip.encode_from_tokens_scheduled(clip.tokenize(PROMPT))
    install_text_hooks()
    ((traced, _),) = clip.encode_from_tokens_scheduled(clip.tokenize(PROMPT))
    assert [(source.text, source.clip) for source in get_tensor_sources(traced)] == [(PROMPT, clip)]
    assert torch.equal(traced, expected)


def test_text_that_bypasses_clip_tokenize_is_traced(install_text_hooks):
    clip = random_models.get_small_pipeline(random_models.FAMILIES[0]).clip
    install_text_hooks()
    encoded = clip.encode_from_tokens(clip.tokenizer.tokenize_with_weights(PROMPT))
    assert [(source.text, source.clip) for source in get_tensor_sources(encoded)] == [(PROMPT, clip)]
