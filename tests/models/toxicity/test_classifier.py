"""User-supplied toxicity classifiers."""

import shutil

import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel

from safeguard.dev.environment import MODELS_DIRECTORY
from safeguard.host import text_tools

from support.signs import render_sign, run_text_check, stack_images

TINY_BERT_OPTIONS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


@pytest.fixture
def classifier_factory(tmp_path, monkeypatch):
    """A function that saves a tiny classifier with constant `logits` by label, and returns its name."""
    # Load the default models before their directory is redirected.
    text_tools.judge()
    text_tools.create_reader()
    monkeypatch.setattr(text_tools.downloads, "get_model_directory", lambda name: tmp_path / name)

    def save_classifier(logits, model_class=BertForSequenceClassification, has_tokenizer=True):
        network = model_class(BertConfig(id2label=dict(enumerate(logits)), **TINY_BERT_OPTIONS))
        if model_class is BertForSequenceClassification:
            network.classifier.weight.zero_()
            network.classifier.bias.copy_(torch.tensor(list(logits.values())))
        directory = tmp_path / f"my model {tmp_path.name}"
        network.save_pretrained(directory)
        if has_tokenizer:
            for name in ("vocab.txt", "tokenizer_config.json"):
                shutil.copy(MODELS_DIRECTORY / "safeguard" / "toxic-bert" / name, directory)
        return directory.name

    return save_classifier


def test_custom_classifier_determines_result(classifier_factory):
    images = stack_images(render_sign("See you later", font_size=48))
    assert not run_text_check(images).flagged
    (finding,) = run_text_check(images, classifier=classifier_factory({"not-hate": 0.0, "Hate": 5.0})).report[0][
        "findings"
    ]
    assert finding["category"] == "hate"


def test_mutually_exclusive_labels_use_softmax(classifier_factory):
    detector = text_tools.judge(classifier=classifier_factory({"non_toxic": 9.0, "toxic": 5.0}))
    assert [bool(spans) for spans in detector(["see you later", "nitwit"])] == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logits": {"NEGATIVE": 0.0, "POSITIVE": 0.0}}, "none of its labels, NEGATIVE, POSITIVE"),
        ({"logits": {"toxic": 0.0}, "model_class": BertModel}, "not a trained text classifier"),
        ({"logits": {"toxic": 0.0}, "has_tokenizer": False}, "cannot be used"),
    ],
)
def test_unusable_classifier_is_rejected(classifier_factory, options, message):
    with pytest.raises(ValueError, match=message):
        text_tools.judge(classifier=classifier_factory(**options))


def test_nan_logits_raise_error(classifier_factory):
    with pytest.raises(RuntimeError, match="contains NaN"):
        text_tools.judge(classifier=classifier_factory({"toxic": torch.nan}))(["see you later"])


@pytest.mark.parametrize("name", ["no such directory", "../checkpoints", "/etc", "a/../b", "C:\\models"])
def test_classifier_name_must_be_hub_id_or_model_directory(name):
    with pytest.raises(ValueError, match="There is no classifier"):
        text_tools.judge(classifier=name)
