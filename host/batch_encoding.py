"""Encodes many prompts in batches. ComfyUI encodes one prompt at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import comfy.model_management
from comfy.sd import CLIP

from ..utils.batching import batch_indices_by_key
from . import clips, text_encoders
from .clips import Tokens
from .conditioning import EncodedPrompt
from .method_patching import Function, wrap_methods
from .text_encoders import TOKENS_PER_BATCH, EncoderOutput, TextEncoder, TokenRows


def _slice_output(output: EncoderOutput, rows: slice) -> EncoderOutput:
    """Return a CPU copy of `rows` of each tensor in `output`."""

    def slice_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: slice_value(item) for name, item in value.items()}
        return None if value is None else value[rows].to("cpu", copy=True)

    return tuple(map(slice_value, output))


def _compute_batch_size(shape: tuple[int, int]) -> int:
    row_count, row_length = shape
    return max(1, TOKENS_PER_BATCH // (row_count * row_length))


def get_encoder_rows(encoder: TextEncoder, tokens: Tokens) -> TokenRows:
    """Return the rows for `encoder` in a tokenizer result, without their weights."""
    return [[token for token, *_ in row] for row in tokens[encoder.key]]


class BatchEncoder:
    def __init__(self, clip: CLIP) -> None:
        self.clip = clip
        self.encoders = text_encoders.get_text_encoders(clip)

    def _load_encoders(self) -> None:
        """Encode an empty prompt, which makes ComfyUI load and patch the weights and select the output layer."""
        self.clip.encode_from_tokens(self.clip.tokenize(""))

    def tokenize(self, text: str) -> Tokens:
        """Tokenize `text` with every weight at 1, because parentheses in a data set are punctuation."""
        tokens = self.clip.tokenize(text)
        unweighted_rows = {
            key: [[(token[0], 1.0) for token in row] for row in rows]
            for key, rows in clips.get_token_rows(tokens).items()
        }
        return tokens | unweighted_rows

    def iterate_outputs(
        self, encoder: TextEncoder, prompts: list[Tokens], trim_padding: bool
    ) -> Iterator[tuple[int, TokenRows, EncoderOutput]]:
        """Yield the index, token rows and output of each prompt, grouped by shape.

        `trim_padding` removes padding that is masked, and thus affects no other token.
        """
        self._load_encoders()
        can_trim = trim_padding and encoder.module.enable_attention_masks and not encoder.is_clip
        rows_per_prompt = []
        for tokens in prompts:
            rows = get_encoder_rows(encoder, tokens)
            if can_trim and len(rows) == 1:
                rows = [rows[0][encoder.find_unpadded_span(rows[0])] or rows[0]]
            rows_per_prompt.append(rows)

        shapes = [(len(rows), len(rows[0])) for rows in rows_per_prompt]
        for indices in batch_indices_by_key(shapes, _compute_batch_size):
            comfy.model_management.throw_exception_if_processing_interrupted()
            with comfy.model_management.cuda_device_context(self.clip.patcher.load_device):
                output = encoder.module.encode([row for index in indices for row in rows_per_prompt[index]])
            for batch_index, index in enumerate(indices):
                rows = rows_per_prompt[index]
                start = batch_index * len(rows)
                yield index, rows, _slice_output(output, slice(start, start + len(rows)))

    def encode_prompts(self, prompts: list[Tokens]) -> list[dict[str, EncoderOutput]]:
        """Return the outputs of each prompt, by encoder key."""
        outputs_per_prompt: list[dict[str, EncoderOutput]] = [{} for _ in prompts]
        for encoder in self.encoders:
            for index, _, output in self.iterate_outputs(encoder, prompts, trim_padding=False):
                outputs_per_prompt[index][encoder.key] = output
        return outputs_per_prompt

    def build_conditioning(self, tokens: Tokens, outputs: dict[str, EncoderOutput]) -> EncodedPrompt:
        """Return the conditioning that ComfyUI builds for `tokens` when the encoders return `outputs`."""
        unused_outputs = dict(outputs)

        def replay_output(key: str, encode: Function, rows: TokenRows) -> EncoderOutput:
            return text_encoders.copy_output(unused_outputs.pop(key))

        with wrap_methods("encode", {encoder.module: partial(replay_output, encoder.key) for encoder in self.encoders}):
            embeddings, pooled, *extras = self.clip.cond_stage_model.encode_token_weights(tokens)
        if unused_outputs:
            raise text_encoders.create_unsupported_error(self.clip)
        return embeddings.cpu(), {"pooled_output": pooled} | dict(*extras)
