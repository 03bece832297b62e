"""Small subword vocabularies that replace the ones that ship inside text encoder checkpoints."""

import io
import json
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import sentencepiece
import tokenizers
from comfy.text_encoders import gpt_oss
from transformers import PreTrainedTokenizerFast

VOCABULARY_SIZE = 2000
_CORPUS_PIECE_COUNT = 4000
# Special token ids that the host's encoder classes hard-code.
GEMMA_TOKEN_IDS = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
XLM_ROBERTA_TOKEN_IDS = {"bos_id": 0, "pad_id": 1, "eos_id": 2, "unk_id": 3}
MT5_TOKEN_IDS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}


@cache
def _load_corpus() -> list[str]:
    """Return the most frequent pieces of the host's T5 vocabulary."""
    path = Path(gpt_oss.__file__).parent / "t5_tokenizer" / "tokenizer.json"
    entries = json.loads(path.read_text(encoding="utf-8"))["model"]["vocab"][:_CORPUS_PIECE_COUNT]
    return [piece.replace("▁", " ") for piece, _ in entries if not piece.startswith("<")]


@cache
def train_sentencepiece_model(**token_ids: Any) -> bytes:
    """Return a serialized model that, like Gemma's, preserves whitespace and encodes unknown characters as bytes."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_load_corpus()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **token_ids,
    )
    return model.getvalue()


def _train_byte_level_tokenizer(corpus: list[str], special_tokens: list[str]) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=special_tokens,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


@cache
def train_harmony_tokenizer() -> tokenizers.Tokenizer:
    """Return a tokenizer with the special tokens of GPT-OSS's chat format."""
    # Repeating the chat template makes each of its words one token, as in the real vocabulary.
    corpus = _load_corpus() + [gpt_oss._lens_render_chat("")] * 10
    return _train_byte_level_tokenizer(corpus, ["<|start|>", "<|message|>", "<|channel|>", "<|end|>"])


def _train_mistral_tokenizer(_path: str) -> PreTrainedTokenizerFast:
    special_tokens = [f"<SPECIAL_{index}>" for index in range(20)]
    special_tokens[:5] = "<unk>", "<s>", "</s>", "[INST]", "[/INST]"
    special_tokens[11] = "<pad>"
    special_tokens[17:19] = "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"
    return PreTrainedTokenizerFast(tokenizer_object=_train_byte_level_tokenizer(_load_corpus(), special_tokens))


# For `PipelineSpec.host_overrides`. These replace the conversion of Mistral's vocabulary file, which ComfyUI 0.30
# does with a `MistralConverter` signature that transformers 5.27 does not have.
MISTRAL_TOKENIZER_OVERRIDES = {
    "comfy.text_encoders.flux.load_mistral_tokenizer": lambda _data: {},
    "comfy.text_encoders.flux.MistralTokenizerClass": SimpleNamespace(from_pretrained=_train_mistral_tokenizer),
}
