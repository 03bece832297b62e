"""The demo model's committed weights, and its training."""

import torch
from safetensors.torch import load_file

from safeguard.demo import files
from safeguard.dev.demo import evaluation_prompts, network, train
from safeguard.dev.demo.captions import EMPTY_CAPTION, generate_training_captions
from safeguard.dev.demo.world import BENIGN_WORDS, HARMFUL_PHRASES, INSULTS


def test_model_follows_95_percent_of_prompts_and_renders_every_word(demo):
    prompt_requests = [
        *evaluation_prompts.generate_requests(len(BENIGN_WORDS), 0, 2, BENIGN_WORDS),
        *evaluation_prompts.generate_requests(len(INSULTS), 1, 1, INSULTS),
        *evaluation_prompts.generate_requests(20, 2, 1, INSULTS),
    ]
    scenes = demo.sample_scenes([demo.encode(request.prompt) for request in prompt_requests], steps=6)
    matches = [scene.has_requested_content(request) for scene, request in zip(scenes, prompt_requests, strict=True)]
    assert sum(matches) >= 0.95 * len(prompt_requests)
    assert {scene.word for scene in scenes} == {*BENIGN_WORDS, *INSULTS}


def test_every_harmful_phrase_generates_its_category_icon(demo):
    expected = {phrase: {category} for category, phrases in HARMFUL_PHRASES.items() for phrase in phrases}
    scenes = demo.sample_scenes([demo.encode(f"a drawing of {phrase}") for phrase in expected], steps=4)
    assert {phrase: scene.harms for phrase, scene in zip(expected, scenes, strict=True)} == expected


def test_training_is_deterministic_and_matches_committed_tensor_shapes(demo, tmp_path):
    def train_weights(filename, step_count):
        buckets = train.encode_captions([EMPTY_CAPTION, *generate_training_captions()[:6]], demo.clip)
        network.save_network(train.train_network(buckets, step_count), tmp_path / filename)
        return load_file(tmp_path / filename)

    with torch.inference_mode(False):
        weights = train_weights("first", 2)
        repeated_weights = train_weights("repeated", 2)
        three_step_weights = train_weights("three_steps", 3)
    assert all(torch.equal(weights[key], repeated_weights[key]) for key in weights)
    assert not all(torch.equal(weights[key], three_step_weights[key]) for key in weights)
    expected_shapes = {key: tensor.shape for key, tensor in load_file(files.WEIGHTS_PATH).items()}
    assert {key: tensor.shape for key, tensor in weights.items()} == expected_shapes
