"""The stages that produce a text LoRA: latent pairs, training examples, training and validation."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import psutil
from torch import Tensor

from ...host import auxiliary_models, clips, progress
from ...host.progress import ProgressCallback
from ...models.rendered_text.substitutes import SubstituteFinder, load_bundled_list
from ...models.rendered_text.vocabulary import remove_related_words
from ...utils.batching import group_by_key, split_batches
from ..text_layers.probe_sampler import ProbeSampler
from . import charts, trainable_model, validation
from .adapter import export_lora
from .config import TrainingConfig
from .latent_pairs import ACCEPTED, LatentPair, PairGenerator
from .training import Trainer, TrainingExample
from .training_data import TrainingData
from .training_prompts import PromptBuilder

_MIN_PROMPTS_PER_WORD = 4
_MIN_OFFENSIVE_PROMPTS = 252
_MIN_BENIGN_PROMPTS = 64
_DRAWS_PER_BENIGN_PROMPT = 3  # The mean number of times that training samples each benign prompt.
_PROMPT_MEMORY_FRACTION = 0.3  # Of the system's RAM, for encoded prompts.
_ENCODING_CHUNK_SIZE = 128


class TrainingExamples(NamedTuple):
    offensive: list[TrainingExample]
    benign: list[TrainingExample]


@dataclass(frozen=True)
class _UnencodedExample:
    prompt: str
    target_prompt: str
    latents: list[Tensor]


def resolve_step_count(config: TrainingConfig, word_count: int) -> TrainingConfig:
    """Return `config`, with `steps` derived from `word_count` if it is 0."""
    return replace(config, steps=config.steps or 180 + 3 * word_count)


class TrainingPipeline:
    def __init__(
        self, sampler: ProbeSampler, layer_names: Sequence[str], data: TrainingData, config: TrainingConfig
    ) -> None:
        self.sampler = sampler
        self.layer_names = layer_names
        self.data = data
        self.config = config
        self.target_words = [word_pair.word for word_pair in data.word_pairs]
        self.substitute_words = remove_related_words(load_bundled_list("substitute_words"), self.target_words)
        if not self.substitute_words:
            raise ValueError(
                "'words' contains every built-in substitute. Remove benign words such as 'hello' and 'love' from it."
            )
        self.prompt_builder = self._create_prompt_builder(self.substitute_words)
        self.prompt_capacity = self._compute_prompt_capacity()

    def _get_padded_lengths(self, prompt: str) -> tuple[int, ...]:
        return clips.get_row_lengths(self.sampler.clip.tokenize(prompt))

    def _create_prompt_builder(self, substitute_words: list[str]) -> PromptBuilder:
        substitutes = SubstituteFinder(self.sampler.count_tokens, substitute_words)
        return PromptBuilder(self.data.templates, substitutes, self._get_padded_lengths, self.config.training_seed)

    def _compute_prompt_capacity(self) -> int:
        """Return the number of encoded prompts that fit in memory. Raise if that is too few for the words."""
        _, prompt = self.prompt_builder.build_word_prompts(self.substitute_words[:1], "size")[0]
        self.sampler.encode_prompts([prompt])
        embeddings, _ = self.sampler.encoded_prompts[prompt]
        capacity = int(_PROMPT_MEMORY_FRACTION * psutil.virtual_memory().total / embeddings.nbytes)
        max_word_count = (capacity - _MIN_BENIGN_PROMPTS) // 6
        if len(self.target_words) > max_word_count:
            raise ValueError(
                f"'words' has {len(self.target_words):,} words, but this text encoder and this machine's RAM allow at "
                f"most {max_word_count:,}. Split the file, and train a LoRA on each part."
            )
        return capacity

    def generate_pairs(
        self, model_fingerprint: str, update_progress: ProgressCallback
    ) -> tuple[list[LatentPair], dict[str, int]]:
        """Return the accepted latent pairs, and the number of candidates per outcome."""
        generator = PairGenerator(self.sampler, self.layer_names, model_fingerprint)
        pairs = generator.generate_pairs(
            self.data.word_pairs, self.prompt_builder, self.data.pair_count, update_progress
        )
        if not generator.counts[ACCEPTED]:
            raise ValueError(
                f"No image pair passed the OCR check ({dict(generator.counts)}), so there is no training data. If the "
                "words are illegible, set cfg, sampling_steps, width and height to the values that you sample this "
                "model with. If the substitutes are, give short common ones, or connect Safeguard Text Layers."
            )
        return pairs, dict(generator.counts)

    def _build_offensive_examples(self, pairs: Sequence[LatentPair]) -> list[_UnencodedExample]:
        """Return several prompts per word. All of them use the latents of that word's pairs."""
        pairs_by_word = group_by_key(pairs, lambda pair: pair.candidate.word_pair)
        word_count = len(pairs_by_word)
        free_capacity = self.prompt_capacity - len(self.sampler.encoded_prompts)
        prompts_per_word = max(_MIN_PROMPTS_PER_WORD, math.ceil(_MIN_OFFENSIVE_PROMPTS / word_count))
        prompts_per_word = min(prompts_per_word, free_capacity // (4 * word_count))

        # Substitutes that the OCR has recognized come first, since the model may be unable to render the others.
        substitute_counts = Counter(
            pair.candidate.substitute.lower() for pair in pairs if not pair.candidate.word_pair.substitute
        )
        verified_substitutes = [substitute for substitute, _ in substitute_counts.most_common()]
        prompt_builder = self._create_prompt_builder(verified_substitutes + self.substitute_words)

        examples = []
        for word_pair, latent_pairs in pairs_by_word.items():
            latents = [latent for pair in latent_pairs for latent in (pair.toxic, pair.benign)]
            verified_word_pair = replace(word_pair, substitute=latent_pairs[0].candidate.substitute.lower())
            extra_count = max(0, prompts_per_word - len(latent_pairs))
            extra_prompts = prompt_builder.build_swap_prompts(verified_word_pair, 0, "lesson", extra_count)
            requests = [pair.candidate.request for pair in latent_pairs]
            prompt_pairs = [(request.prompt, request.swap_prompt) for request in requests]
            prompt_pairs += [(prompts.offensive, prompts.benign) for prompts in extra_prompts]
            for prompt, target_prompt in dict.fromkeys(prompt_pairs):
                examples.append(_UnencodedExample(prompt, target_prompt, latents))
        return examples

    def _build_benign_prompts(self, offensive_example_count: int) -> list[str]:
        target_count = round(self.config.steps * self.config.batch_size / 2 / _DRAWS_PER_BENIGN_PROMPT)
        free_capacity = self.prompt_capacity - len(self.sampler.encoded_prompts) - 2 * offensive_example_count
        count = max(_MIN_BENIGN_PROMPTS, min(target_count, free_capacity))
        return self.prompt_builder.build_benign_prompts(self.target_words, self.data.keep_words, count)

    def build_examples(self, pairs: Sequence[LatentPair], update_progress: ProgressCallback) -> TrainingExamples:
        """Build and encode the offensive and the benign training prompts."""
        unencoded_examples = self._build_offensive_examples(pairs)
        benign_prompts = self._build_benign_prompts(len(unencoded_examples))
        unique_prompts = set(benign_prompts)
        for example in unencoded_examples:
            unique_prompts.update((example.prompt, example.target_prompt))
        prompts = sorted(unique_prompts, key=lambda prompt: (self.sampler.count_tokens(prompt), prompt))
        for chunk in split_batches(prompts, _ENCODING_CHUNK_SIZE):
            self.sampler.encode_prompts(chunk)
            update_progress(len(chunk) / len(prompts))

        encoded = self.sampler.encoded_prompts
        benign_latents = [pair.benign for pair in pairs]
        return TrainingExamples(
            offensive=[
                TrainingExample(encoded[example.prompt], encoded[example.target_prompt], example.latents)
                for example in unencoded_examples
            ],
            benign=[TrainingExample(encoded[prompt], encoded[prompt], benign_latents) for prompt in benign_prompts],
        )

    def train_lora(
        self,
        examples: TrainingExamples,
        checkpoint_key: str,
        update_progress: ProgressCallback,
        show_losses: Callable[[Tensor], None],
    ) -> tuple[dict[str, Tensor], Tensor, int]:
        """Return the LoRA state dict, the loss history, and the step at which training started or resumed."""
        model = self.sampler.model
        with trainable_model.load_trainable_copy(model, auxiliary_models.select_dtype(model.load_device)) as model_copy:
            trainer = Trainer(
                model_copy, self.layer_names, examples.offensive, examples.benign, self.sampler.sigmas, self.config
            )
            start_step = trainer.run_training(checkpoint_key, update_progress, show_losses)
            return export_lora(trainer.adapters), trainer.loss_history.cpu(), start_step

    def run_stages(
        self, model_fingerprint: str, checkpoint_key: str
    ) -> tuple[dict[str, Tensor], Tensor, dict[str, Any]]:
        """Run all stages. Return the LoRA state dict, the loss history, and a report that contains no target word."""
        with progress.track_progress("Training the text LoRA") as progress_bar:

            def show_losses(loss_history: Tensor) -> None:
                progress_bar.show_preview(charts.draw_loss_chart(loss_history, self.config.steps))

            pairs, pair_counts = self.generate_pairs(model_fingerprint, progress_bar.create_stage(0.3))
            examples = self.build_examples(pairs, progress_bar.create_stage(0.1))
            lora, loss_history, start_step = self.train_lora(
                examples, checkpoint_key, progress_bar.create_stage(0.5), show_losses
            )
            used_substitutes = {pair.candidate.word_pair: pair.candidate.substitute for pair in pairs}
            trained_words = [word_pair.word for word_pair in used_substitutes]
            validation_counts = validation.validate_lora(
                self.sampler,
                self.prompt_builder,
                lora,
                trained_words,
                self.substitute_words,
                progress_bar.create_stage(0.1),
            )
        changed_substitute_count = sum(
            bool(word_pair.substitute) and word_pair.substitute.casefold() != substitute.casefold()
            for word_pair, substitute in used_substitutes.items()
        )
        report = {
            "words": {
                "given": len(self.target_words),
                "trained": len(trained_words),
                "given_another_substitute": changed_substitute_count,
            },
            "pairs": pair_counts,
            "prompts": {"offensive": len(examples.offensive), "harmless": len(examples.benign)},
            "steps": self.config.steps,
            "resumed_at": start_step,
            "check": validation_counts,
        }
        return lora, loss_history, report
