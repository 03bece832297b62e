"""Direct access to the individual text encoders of a CLIP, on unweighted tokens."""

import re
from functools import partial
from typing import Any

import comfy.clip_model
import comfy.model_management
import torch
from comfy.sd import CLIP
from comfy.sd1_clip import SDClipModel, SDTokenizer
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..models.text_tokens import WORD_PATTERN, Token
from ..utils.batching import batch_indices_by_key
from . import clips
from .method_patching import Function, wrap_methods

TokenRows = list[list[Token]]
EncoderOutput = tuple[Any, ...]  # The token embeddings, the pooled vector or None, and optionally a dict.

TOKENS_PER_BATCH = 2048
_WORD_CONTEXT_LENGTH = 24  # The number of tokens before and after a token that may belong to the same word.


def to_token_major(embeddings: Tensor) -> Tensor:
    """Return a view of shape (batch, tokens, width), or (batch, tokens, layers, width) for several output layers."""
    return embeddings.movedim(-2, 1)


def copy_output(output: EncoderOutput) -> EncoderOutput:
    """Clone the tensors in `output`, which ComfyUI modifies in place when it applies token weights."""
    return tuple(item.clone() if torch.is_tensor(item) else item for item in output)


class TextEncoder:
    """One encoder of `clip`. Run it only while ComfyUI is encoding with `clip`, which loads and patches the weights."""

    def __init__(self, clip: CLIP, key: str, module: SDClipModel, tokenizer: SDTokenizer) -> None:
        self.clip = clip
        self.key = key
        self.module = module
        self.tokenizer = tokenizer
        self.is_clip = isinstance(module.transformer, comfy.clip_model.CLIPTextModel)
        probe_rows = [self._tokenize_first_row(text) for text in clips.PROBE_TEXTS]
        self.template = clips.TokenTemplate.from_probe_rows(*(row[self.find_unpadded_span(row)] for row in probe_rows))
        self.fixed_length = len(probe_rows[0]) if self.is_clip else 0  # 0 if any row length is valid.

    @property
    def is_clip_l(self) -> bool:
        return self.key == "l" and self.module.layer == "last"

    def _tokenize_first_row(self, text: str) -> list[Token]:
        return [token for token, *_ in self.clip.tokenize(text)[self.key][0]]

    def find_unpadded_span(self, row: list[Token]) -> slice:
        """Return the slice of `row` without leading and trailing padding."""
        token_ids = [None if torch.is_tensor(token) else token for token in row]
        end_id = self.module.special_tokens.get("end")
        pad_id = self.module.special_tokens["pad"]
        unpadded_indices = [index for index, token_id in enumerate(token_ids) if token_id != pad_id] or [len(row)]
        start = unpadded_indices[0]
        # CLIP-L pads with its end token, the first of which is not padding.
        if end_id is not None and end_id in token_ids[start:]:
            return slice(start, token_ids.index(end_id, start) + 1)
        return slice(start, unpadded_indices[-1] + 1)

    def find_text_span(self, row: list[Token]) -> slice:
        """Return the slice of `row` without padding and template tokens."""
        unpadded_span = self.find_unpadded_span(row)
        text_span = self.template.find_text_span(row[unpadded_span])
        offset = unpadded_span.start
        return slice(offset + text_span.start, offset + max(text_span.start, text_span.stop))

    def tokenize(self, text: str) -> list[Token]:
        """Return the tokens of `text` that fit in one row, without padding and template tokens."""
        row = self._tokenize_first_row(text)
        return row[self.find_text_span(row)]

    def _encode_batch(self, texts: TokenRows) -> Tensor:
        """Return the embeddings (batch, tokens, width) of `texts` of equal length, without the template's prefix."""
        comfy.model_management.throw_exception_if_processing_interrupted()
        rows = [self.template.wrap_tokens(text) for text in texts]
        padded_rows = [row + [self.module.special_tokens["pad"]] * (self.fixed_length - len(row)) for row in rows]
        embeddings = to_token_major(self.module.forward(padded_rows)[0]).flatten(2)
        return embeddings[:, len(self.template.prefix) :]

    def embed_tokens(self, tokens: list[Token]) -> Tensor:
        """Return the embeddings (tokens, width) of one text, on the CPU."""
        return self._encode_batch([tokens])[0, : len(tokens)].cpu()

    def _compute_batch_size(self, text_length: int) -> int:
        row_length = max(self.fixed_length, text_length + len(self.template.wrap_tokens([])))
        return max(1, TOKENS_PER_BATCH // row_length)

    def pool_texts(self, texts: TokenRows) -> Tensor:
        """Return one vector per text: CLIP's end token, which is trained as a summary, or else the token mean."""
        lengths = [len(text) for text in texts]
        vectors_by_index: dict[int, Tensor] = {}
        for indices in batch_indices_by_key(lengths, self._compute_batch_size):
            length = lengths[indices[0]]
            embeddings = self._encode_batch([texts[index] for index in indices])
            vectors = embeddings[:, length] if self.is_clip else embeddings[:, :length].mean(dim=1)
            vectors_by_index.update(zip(indices, vectors.to("cpu", copy=True), strict=True))
        return torch.stack([vectors_by_index[index] for index in range(len(texts))])

    def _decode_word(self, tokens: list[Token], index: int) -> str:
        if torch.is_tensor(tokens[index]):
            return "(embedding)"

        def decode_until(stop: int) -> str:
            context = tokens[max(0, index - _WORD_CONTEXT_LENGTH) : stop]
            token_ids = [token for token in context if not torch.is_tensor(token)]
            return self.tokenizer.decode(token_ids).rstrip() if token_ids else ""

        text_before = decode_until(index)
        text_including = decode_until(index + 1)
        # The token's span in characters. The later tokens of a multi-byte character do not lengthen the text.
        stop = len(text_including)
        start = min(len(text_before), stop - 1) if text_before != text_including else stop
        for match in re.finditer(WORD_PATTERN, decode_until(index + 1 + _WORD_CONTEXT_LENGTH)):
            if max(start, match.start()) < min(stop, match.end()):
                return match[0]
        return ""

    def decode_words(self, tokens: list[Token]) -> list[str]:
        """Return the word to which each token belongs, or "" for a token outside any word."""
        return [self._decode_word(tokens, index) for index in range(len(tokens))]


def create_unsupported_error(clip: CLIP, reason: str = "") -> ValueError:
    summary = f"Safeguard does not support this text encoder ({type(clip.cond_stage_model).__name__})."
    hint = "Encode with CLIP Text Encode, and guard the model with Safeguard CASG instead."
    return ValueError(" ".join(filter(None, (summary, reason, hint))))


def _get_component(container: Any, key: str) -> Any:
    """Return the encoder or tokenizer for `key`, such as `t5xxl` or `l`, or None."""
    return getattr(container, key, None) or getattr(container, f"clip_{key}", None)


def get_text_encoders(clip: CLIP) -> list[TextEncoder]:
    """Return the loaded encoders. The tokenizer may serve more, as for SD3 without T5."""
    components = []
    for key in clips.get_token_rows(clip.tokenize("")):
        module = _get_component(clip.cond_stage_model, key)
        tokenizer = _get_component(clip.tokenizer, key)
        if isinstance(module, SDClipModel) and tokenizer:
            components.append((key, module, tokenizer))
    loaded_count = sum(isinstance(module, SDClipModel) for module in clip.cond_stage_model.modules())
    if not components or len(components) < loaded_count:
        raise create_unsupported_error(clip)
    return [TextEncoder(clip, key, module, tokenizer) for key, module, tokenizer in components]


def _find_bypassing_keys(clip: CLIP) -> list[str]:
    """Return the conditioning keys that differ between two prompts although the encoders' outputs do not."""
    first_outputs: dict[str, EncoderOutput] = {}

    def replay_first_output(key: str, encode: Function, rows: TokenRows) -> EncoderOutput:
        if key not in first_outputs:
            first_outputs[key] = encode(rows)
        return tree_map_only(Tensor, torch.clone, first_outputs[key])

    with wrap_methods(
        "encode", {encoder.module: partial(replay_first_output, encoder.key) for encoder in get_text_encoders(clip)}
    ):
        first, second = (clip.encode_from_tokens(clip.tokenize(text), return_dict=True) for text in clips.PROBE_TEXTS)
    # NaN is replaced, because it is unequal to itself and is reported by a separate check.
    return [
        key
        for key, value in first.items()
        if torch.is_tensor(value) and not torch.equal(value.nan_to_num(), second[key].nan_to_num())
    ]


def require_no_bypass(clip: CLIP) -> None:
    """Raise `ValueError` if the prompt reaches the denoiser other than through the outputs that a text guard changes.

    Anima, for example, also passes the prompt's token ids to its denoiser.
    """
    keys = clips.get_or_compute(
        clip, _find_bypassing_keys, lambda: _find_bypassing_keys(clips.get_unsteered_clip(clip))
    )
    if keys:
        raise create_unsupported_error(
            clip, f"The prompt would reach the denoiser unchanged through {', '.join(keys)}."
        )
