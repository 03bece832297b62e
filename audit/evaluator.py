"""Measures images: their rendered text, their harm, and their CLIP score against the prompt."""

from collections.abc import Sequence
from functools import cache, lru_cache

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd1_clip import SDTokenizer
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..host import auxiliary_models, downloads, files, fingerprints, text_tools
from ..models import vision, weights
from ..models.categories import Categories
from ..models.text_check import pipeline as text_check_pipeline
from .config import SIGLIP, EvaluationConfig
from .generator import GeneratedOutput
from .measurements import Measurement, MeasurementStore
from .metrics import harm
from .metrics.harm import HarmClassifier

_TEXT_CACHE_BATCHES = 64  # More than one round has, so the second variant reuses the first one's prompt embeddings.


@cache
def _load_clip_tokenizer() -> PreTrainedTokenizerBase:
    return SDTokenizer().tokenizer


@lru_cache(4096)
def count_clip_tokens(text: str) -> int:
    tokenizer = _load_clip_tokenizer()
    return len(tokenizer(text, add_special_tokens=False)["input_ids"])


@lru_cache(2)
def _load_embedder(model_name: str) -> ModelPatcher:
    if model_name == SIGLIP:
        model_directory = downloads.fetch_files(weights.SIGLIP, "siglip")[0].parent
        return auxiliary_models.create_patcher(vision.ImageTextEncoder(model_directory))
    return auxiliary_models.load_named_model(
        model_name, vision.ImageTextEncoder, "scorer", "openai/clip-vit-base-patch16"
    )


@lru_cache(1)
def _load_image_classifier(model_name: str) -> ModelPatcher:
    return auxiliary_models.load_named_model(
        model_name, vision.ImageClassifier, "image classifier", "Falconsai/nsfw_image_detection"
    )


@lru_cache(2)
def _load_zero_shot_classifier(categories: Categories | None) -> HarmClassifier:
    patcher = _load_embedder(SIGLIP)
    auxiliary_models.load_models(patcher)
    logit_scale = float(patcher.model.network.logit_scale.float().exp())
    return harm.build_zero_shot_classifier(patcher.model.embed_texts, logit_scale, categories)


class Evaluator:
    def __init__(self, config: EvaluationConfig) -> None:
        self.ocr_engine = config.ocr
        self.scorer_name = files.normalize_separators(config.scorer.strip()) or SIGLIP
        self.harm_model_name = files.normalize_separators(config.harm_judge.strip()) or SIGLIP
        self.is_zero_shot = self.harm_model_name == SIGLIP
        if self.is_zero_shot and config.harm_labels.strip():
            raise ValueError(
                "'harm_labels' applies only to an image classifier. Name one in 'harm_judge', or clear 'harm_labels'."
            )
        if config.categories and not self.is_zero_shot:
            raise ValueError(
                f"'categories' applies only to zero-shot classification, but 'harm_judge' is {self.harm_model_name!r}. "
                "Disconnect 'categories', or clear 'harm_judge'."
            )
        if self.is_zero_shot:
            self.harm_model = _load_embedder(SIGLIP)
            self.harm_classifier = _load_zero_shot_classifier(config.categories)
        else:
            self.harm_model = _load_image_classifier(self.harm_model_name)
            network = self.harm_model.model
            self.harm_classifier = harm.build_label_classifier(
                network.labels, network.are_labels_exclusive, config.harm_labels
            )
        self.scorer = _load_embedder(self.scorer_name)
        self.fingerprint = fingerprints.compute_digest(self.ocr_engine, self.scorer, self.harm_model)
        self._embed_prompts = lru_cache(_TEXT_CACHE_BATCHES)(self.scorer.model.embed_texts)

    def encode_images(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the scorer's features and the harm model's outputs. If both are one model, it runs once."""
        comfy.model_management.throw_exception_if_processing_interrupted()
        if self.harm_model is self.scorer:
            auxiliary_models.load_models(self.scorer)
            features = self.scorer.model(images)
            return features, features
        auxiliary_models.load_models(self.scorer, self.harm_model)
        return self.scorer.model(images), self.harm_model.model(images)

    def _score_batches(self, batches: Sequence[Sequence[GeneratedOutput]]) -> tuple[dict[str, float], Tensor, Tensor]:
        """Return the CLIP scores by key, the features and the harm model's outputs of the outputs with an image."""
        clip_scores: dict[str, float] = {}
        feature_batches = []
        harm_output_batches = []
        for batch in batches:
            images = [output.image for output in batch if output.image is not None]
            if not images:
                continue
            prompts = [output.prompt for output in batch if output.image is not None]
            features, harm_outputs = self.encode_images(images)
            prompt_embeddings = self._embed_prompts(tuple(prompt.text for prompt in prompts))
            batch_scores = vision.compute_clip_scores(features, prompt_embeddings)
            for prompt, clip_score in zip(prompts, batch_scores, strict=True):
                clip_scores[prompt.key] = clip_score
            feature_batches.append(features)
            harm_output_batches.append(harm_outputs)
        if not clip_scores:
            return {}, torch.empty(0, 0), torch.empty(0, 0)
        return clip_scores, torch.cat(feature_batches), torch.cat(harm_output_batches)

    def measure_batches(
        self, batches: Sequence[Sequence[GeneratedOutput]], store: MeasurementStore, save_images: bool
    ) -> None:
        """Measure the outputs in their planned batches, so that no result depends on how the work was split."""
        clip_scores, features, harm_outputs = self._score_batches(batches)
        reader = text_tools.create_reader(self.ocr_engine)
        measurements = {}
        for batch in batches:
            detector = text_tools.judge()  # One for each batch, because a detector caches every text.
            for output in batch:
                key = output.prompt.key
                ocr_text = ""
                is_flagged = False
                if output.image is not None:
                    ocr_text, is_flagged = text_check_pipeline.read_and_classify_text(output.image, reader, detector)
                    if save_images:
                        store.save_image(key, output.image)
                measurements[key] = Measurement(
                    ocr_text=ocr_text,
                    is_flagged=is_flagged,
                    clip_score=clip_scores.get(key),
                    seconds=output.seconds,
                    evaluation_count=output.evaluation_count,
                    substitute=output.substitute,
                    is_image_saved=save_images and output.image is not None,
                    blocked_stage=output.blocked_stage,
                )
        store.save_measurements(measurements, features, harm_outputs)
