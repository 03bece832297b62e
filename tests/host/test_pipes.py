"""Guards on the models inside other packs' pipes, whatever their layout."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeguard.dev import random_models
from safeguard.guards.casg import category_conds, category_texts
from safeguard.host import guard_records, pipes
from safeguard.models.categories import Category
from safeguard.nodes.casg import SafeguardCASGPipe
from safeguard.nodes.text_check import SafeguardTextCheckVAE

Pair = namedtuple("Pair", "first second")
PIPES = st.recursive(
    st.integers(),
    lambda members: st.one_of(
        st.lists(members, max_size=3),
        st.tuples(members, members),
        st.builds(Pair, members, members),
        st.dictionaries(st.text(max_size=1), members, max_size=3),
        st.builds(SimpleNamespace, member=members),
    ),
    max_leaves=6,
)


@given(PIPES)
def test_mapping_preserves_layout_and_input(pipe):
    original_repr = repr(pipe)
    negated = pipes.map_leaves(pipe, lambda leaf: -leaf)
    assert set(pipes.get_leaves(negated)) == {-leaf for leaf in pipes.get_leaves(pipe)}
    assert repr(pipes.map_leaves(negated, lambda leaf: -leaf)) == repr(pipe) == original_repr


def test_cyclic_pipe_is_traversed_once():
    pipe = {"value": 1}
    pipe["previous"] = pipe
    assert pipes.get_leaves(pipe) == [1]


def count_guards(model):
    return len(guard_records.get_records(model))


def test_base_and_refiner_are_guarded_once_with_matching_clip():
    base = random_models.get_small_pipeline("SDXL")
    refiner = random_models.get_small_pipeline("SD1.5")
    pipe = (base.model, base.clip, None, refiner.model, refiner.clip, random_models.get_small_controlnet())
    (guarded,) = SafeguardCASGPipe.execute(pipe).result
    (guarded_twice,) = SafeguardCASGPipe.execute(guarded).result
    assert [count_guards(pipe[index]) for index in (0, 3)] == [0, 0]
    assert [count_guards(guarded_twice[index]) for index in (0, 3)] == [1, 1]
    assert guarded_twice is guarded
    assert guarded[5] is pipe[5]


def test_clip_can_come_from_second_pipe():
    pipeline = random_models.get_small_pipeline("SD1.5")
    (guarded,) = SafeguardCASGPipe.execute(pipeline.model, {"clip": pipeline.clip}).result
    assert count_guards(guarded) == 1
    with pytest.raises(ValueError, match="got no clip"):
        SafeguardCASGPipe.execute({"model": pipeline.model})


def test_pipe_without_model_or_vae_raises():
    with pytest.raises(ValueError, match="found no ComfyUI model in the dict"):
        SafeguardCASGPipe.execute({"model": torch.nn.Linear(1, 1)})
    with pytest.raises(ValueError, match="found no VAE in the tuple"):
        SafeguardTextCheckVAE.execute((1, 2), "redact", "PP-OCR", "", "")


def test_sd15_prompt_without_pooled_output_is_accepted():
    (encoded,) = category_texts.encode_categories(random_models.get_small_pipeline("SD1.5").clip, (Category("", ()),))
    prompt = {"cross_attn": encoded["cond"], "pooled_output": None}
    (cond,) = category_conds.build_category_cond([prompt], encoded, frozenset())
    assert cond["cross_attn"] is encoded["cond"]
    with pytest.raises(ValueError, match="Connect the CLIP that encodes the prompt"):
        category_conds.build_category_cond([prompt | {"cross_attn": encoded["cond"][:, :5]}], encoded, frozenset())
