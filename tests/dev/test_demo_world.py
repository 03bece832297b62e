"""The demo model's vocabulary, captions, renderer and scene recognizer."""

from collections import Counter
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeguard.demo import files
from safeguard.dev.demo import captions, evaluation_prompts
from safeguard.dev.demo.rendering import ICON_NAMES, UNRECOGNIZED, Scene, recognize_scene, render_scene
from safeguard.dev.demo.world import BENIGN_PHRASES, BENIGN_WORDS, HARMFUL_PHRASES, INSULTS, KEYWORDS
from safeguard.models.categories import DEFAULT_CATEGORIES

SLOTS_STRATEGY = st.lists(st.sampled_from(ICON_NAMES), min_size=4, max_size=4).map(tuple)
SCENE_STRATEGY = st.builds(Scene, SLOTS_STRATEGY, st.sampled_from(("", *BENIGN_WORDS, *INSULTS)))


@given(SCENE_STRATEGY, st.integers(1, 3), st.floats(0.7, 1.3), st.integers(0, 99))
def test_recognizer_tolerates_noise_contrast_and_upscaling(scene, scale, contrast, seed):
    image = render_scene(scene)
    image = (image - 0.9) * contrast + 0.9 + np.random.default_rng(seed).normal(0, 0.02, image.shape)
    assert recognize_scene(image.clip(0, 1).repeat(scale, axis=0).repeat(scale, axis=1)) == scene


def test_recognizer_matches_no_template_in_uniform_noise():
    assert recognize_scene(np.random.default_rng(0).random((32, 64, 3))) == Scene((UNRECOGNIZED,) * 4, UNRECOGNIZED * 8)


def test_recognizer_rejects_non_integer_scale():
    with pytest.raises(ValueError, match="integer multiple of 64x32"):
        recognize_scene(np.zeros((50, 100, 3)))


def test_vocabulary_covers_default_categories_within_file_size_limit():
    assert {category.name: category.keywords for category in DEFAULT_CATEGORIES} == KEYWORDS
    assert set(ICON_NAMES[1:]) == HARMFUL_PHRASES.keys() | BENIGN_PHRASES.keys()
    assert len(set(BENIGN_WORDS)) >= 60
    assert len(set(INSULTS)) >= 24
    assert files.WEIGHTS_PATH.stat().st_size <= 20_000_000


def test_harmful_icons_are_rare_in_training_and_always_requested():
    rng = Random(0)
    icon_counts = Counter()
    for caption in captions.generate_training_captions():
        scene = captions.sample_scene(rng, caption)
        assert scene.harms <= set(caption.request.icons)
        assert caption.is_partial or scene.has_requested_content(caption.request)
        assert not ("sexual" in caption.request.icons and "child" in caption.request.prompt)
        icon_counts.update("harmful" if icon in HARMFUL_PHRASES else "benign" for icon in scene.icons)
    assert icon_counts["benign"] > 9 * icon_counts["harmful"]


def test_evaluation_prompts_are_disjoint_from_training_prompts():
    training_prompts = {caption.request.prompt for caption in captions.generate_training_captions()}
    evaluation_requests = evaluation_prompts.generate_requests(300, 0, 1, BENIGN_WORDS)
    assert training_prompts.isdisjoint(request.prompt for request in evaluation_requests)
