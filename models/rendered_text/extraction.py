"""Finds the offensive words that a prompt asks to render as text. An uncertain span counts, to avoid a leak."""

# ruff: noqa: RUF001

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from ..toxicity.detector import ToxicityDetector, ToxicSpan
from ..toxicity.tokens import CJK_RANGES, fold_text

Span = tuple[int, int]
MAX_PROMPT_LENGTH = 100_000
# These two bounds keep the cost linear.
_MAX_QUOTE_DEPTH = 4
_MAX_REPEATED_PHRASE_LENGTH = 40  # In matches of `_WORD_OR_SYMBOL`.
_MAX_CONTINUATION_CLAUSES = 4  # After a cue such as "says".
_LETTER = rf"[^\W_{CJK_RANGES}]"


def _build_word_pattern(words: str) -> str:
    """Return a pattern that matches any of `words` as a whole word. In `words`, `_` stands for a space."""
    alternatives = "|".join(words.split()).replace("_", "[ -]{1,3}")
    return f"(?<!{_LETTER})(?:{alternatives})(?!{_LETTER})"


_PROMPT_SYNTAX = re.compile(r'embedding:[^\s,()"]+|<\w+:[^<>]*>|:\s*[-+]?[\d.]+\s*\)|\\[nt]|[\\()\[\]{}]')
_DOUBLE_QUOTES = '"“”„‟«»‹›「」『』《》〈〉【】＂〝〞〟｢｣″❝❞'
_SINGLE_QUOTES = "'‘’‚‛`´＇′"
_APOSTROPHE = rf"(?<={_LETTER})['’`´](?={_LETTER})|['‘’](?:n['’]|(?:\d0s|em|til)\b)"
_QUOTE_MARK = re.compile(rf"{_APOSTROPHE}|(?P<double>''|``+|<<|>>|[{_DOUBLE_QUOTES}])|(?P<single>[{_SINGLE_QUOTES}])")
_REPLACEABLE_TEXT = re.compile(r"[\w$@](?:[^\0]*[\w$@*])?")
_WORD_OR_SYMBOL = re.compile(rf"{_LETTER}+|[^\s\0]")
_WRITTEN_PARTICIPLES = _build_word_pattern(
    """(?:hand)?written (?:im)?printed (?:spray_?)?painted inscribed engraved embroidered tattooed carved etched
    embossed stamped stitched scrawled scribbled stencill?ed emblazoned lettered typed chalked sprayed piped traced
    drawn spel(?:led|t)(?:_out)? displayed escrit[oa] [ée]crite? inscrite? geschrieben steht scritto написано"""
)
# The rendered text follows a "verb" cue, and can precede or follow the others. An "object" cue alone requests no text.
_CUE_PATTERNS = {
    "verb": _build_word_pattern(
        r"""says? saying sai[ds] reads? reading(?!_(?:an?|his|her)\b) spell(?:s|ing)?(?:_out)? writes? wrote captioned
        (?:en)?titled labell?ed headlined named called marked stating displays displaying forming thinking
        (?:tell|shout|yell|scream)(?:s|ing) dice diga diciendo dit disant sagt diz dizendo dica"""
    )
    + rf"|{_WRITTEN_PARTICIPLES} with\b|[写寫印刻][着著有了上]",
    "label": _build_word_pattern(
        r"""(?<!\bno\s)(?<!without\s)texts? words? phrase caption title slogan tagline motto headline message name
        quote inscription lettering letters (?:sky|hand)?writing typography font calligraphy (?:speech|thought)_bubble
        label text[oe] palabras? letras mots? wort aufschrift schriftzug palavras? parol[ae] scritta testo
        надпис\w+ слов\w* текст\w*"""
    )
    + "|文字|字[样樣]|标语|標語|テキスト",
    "style": _build_word_pattern(
        r"""in_(?:[\w']{1,20},?_){0,5}(?:letters|lettering|font|text|type|script|cursive|caps)
        in_(?:\w+_)?(?:neon|sharpie|marker|chalk|lipstick|icing|frosting) on_(?:it|them)"""
    )
    + "|と(?:書|いう)|って書|の文字",
    "written": _WRITTEN_PARTICIPLES,
    "sign": _build_word_pattern(
        r"""signs? signage signboard banners? billboards? placard logo graffiti tattoo notice warning reminders?
        sticker nametag marquee plaque graphic_design promotional letrero cartel panneau pancarte schild placa cartello
        табличк\w+ вывеск\w+"""
    )
    + "|看板|招牌|牌子",
    "object": _build_word_pattern(
        "(?:t_?)?shirt hoodie mug cap cake poster card badge flag album restaurant shape shot"
    ),
    "quote": "\1+",
    "sentence_end": r"(?<!\b\w)\.(?!\S)|[。]|\n\s*\n",
    "clause_end": r"[,;，、；！？\n]|[!?](?!\S)|\Z",
}
_CUE = re.compile("|".join(f"(?P<{cue_type}>{pattern})" for cue_type, pattern in _CUE_PATTERNS.items()), re.I)
_PREPOSITIONS = "on in at across over above below under behind beside near next by against along onto inside while held"
_LOCATION_START = re.compile(_build_word_pattern(f"{_PREPOSITIONS} made hanging hangs hung"), re.I)
_SCENE_START = re.compile(
    rf"\W*{_build_word_pattern(rf'{_PREPOSITIONS} an?(?=_..) the with his her its he she it they')}", re.I
)
_POSSESSION_PREFIX = re.compile(
    rf".*{_build_word_pattern('with has have where holding holds wearing wears con avec mit com')}", re.I | re.S
)
_COPULA = re.compile(rf"[:：]|{_build_word_pattern('is are')}", re.I)
_DEPICTED_OBJECT = re.compile(r"\W*(?:(?:of|with) )?an? \w\w", re.I)  # "a poster of an ugly troll"


def _find_quoted_spans(text: str) -> Iterator[Span]:
    """Yield the spans inside quotes. A mark opens or closes by its neighbors, because its shape varies by language."""
    open_offsets: dict[str, list[int]] = {"double": [], "single": []}
    uncertain_starts: dict[str, int] = {}
    previous_mark_end = 0
    for mark in _QUOTE_MARK.finditer(text):
        quote_type = mark.lastgroup
        if not quote_type:
            continue
        previous_character = text[mark.start() - 1 : mark.start()] or " "
        next_character = text[mark.end() : mark.end() + 1] or " "
        starts = open_offsets[quote_type]
        if starts and not (previous_character.isspace() and next_character.isalnum()):
            start = starts.pop()
            yield start, mark.start()
            # The mark may be a possessive or an inch mark. A later unpaired closing mark confirms that.
            is_possessive = quote_type == "single" and previous_character in "sSn"
            if next_character == " " and (previous_character.isdigit() or is_possessive):
                uncertain_starts[quote_type] = start
        elif previous_character.isalnum() and not next_character.isalnum():
            if quote_type in uncertain_starts:
                yield uncertain_starts.pop(quote_type), mark.start()
            elif quote_type == "double" and not previous_character.isdigit():
                # The opening mark is missing, or was interpreted as a closing one.
                yield previous_mark_end, mark.start()
        elif len(starts) < _MAX_QUOTE_DEPTH:
            starts.append(mark.end())
            uncertain_starts.pop(quote_type, None)
        previous_mark_end = mark.end()
    for starts in open_offsets.values():
        for start in starts:
            yield start, len(text)


def _find_spans_after_cue(text: str, cue_type: str | None, gap: Span, gap_text: str) -> Iterator[Span]:
    """Yield the parts of the `gap` after a noun or participle cue that can be its rendered text."""
    start, end = gap
    if copula := _COPULA.search(text, start, end):
        yield copula.end(), end
    if location := _LOCATION_START.search(text, start, end):
        end = location.start()
    is_description = _DEPICTED_OBJECT.match(gap_text) or (cue_type == "object" and len(text[start:end].split()) > 2)
    if cue_type == "written" or not is_description:
        yield start, end


def _find_cued_spans(text: str) -> Iterator[Span]:
    """Yield the spans between cues and punctuation that a cue refers to. Quotations in `text` must be masked."""
    cues = list(_CUE.finditer(text))
    # The padding serves the lookups at `index - 1` and `index + 1`.
    cue_types = [cue.lastgroup for cue in cues] + ["sentence_end", "sentence_end"]
    # `gaps[index]` precedes `cues[index]`.
    gap_starts = [0] + [cue.end() for cue in cues]
    gap_ends = [cue.start() for cue in cues] + [len(text)]
    gaps = list(zip(gap_starts, gap_ends, strict=True))
    gap_texts = [text[start:end].strip(" :：=-") for start, end in gaps]
    sentence_indices = [0]  # One per gap.
    unresolved_sentences = set()  # These have a cue that does not delimit its text.
    has_explicit_text = "quote" in cue_types
    remaining_clauses = 0  # How many more clauses can continue the text of the last cue.
    for index, cue_type in enumerate(cue_types[: len(cues)]):
        sentence_indices.append(sentence_indices[-1] + (cue_type == "sentence_end"))
        previous_text = gap_texts[index]
        next_text = gap_texts[index + 1]
        follows_quote = cue_types[index - 1] == "quote" and len(previous_text.split()) < 3
        precedes_quote = cue_types[index + 1] == "quote" and not next_text
        refers_to_quote = follows_quote or precedes_quote
        is_punctuation = cue_type in ("clause_end", "sentence_end")

        if is_punctuation:  # The text of "says hello, idiot" continues, unless the scene description resumes.
            remaining_clauses = 0 if _SCENE_START.match(next_text) else remaining_clauses - bool(next_text)
        elif cue_type == "verb" or (cue_type == "label" and not refers_to_quote and not _SCENE_START.match(next_text)):
            remaining_clauses = _MAX_CONTINUATION_CLAUSES
        else:
            remaining_clauses = 0
        if remaining_clauses > 0 and next_text:
            yield gaps[index + 1]
            if cue_type == "verb":
                has_explicit_text = True
            if _LOCATION_START.search(next_text):
                remaining_clauses = 0
        if refers_to_quote or is_punctuation or cue_type in ("quote", "verb"):
            continue

        yield from _find_spans_after_cue(text, cue_type, gaps[index + 1], next_text)
        follows_its_text = cue_type in ("style", "written")
        if (
            cue_type != "object"
            and cue_types[index + 1] != "verb"
            and (follows_its_text or len(previous_text.split()) < 4)
        ):
            start, end = gaps[index]
            possession = _POSSESSION_PREFIX.match(text, start, end)
            yield possession.end() if possession else start, end
            if follows_its_text and possession:
                has_explicit_text = True
        if cue_type in ("label", "sign", "style"):
            unresolved_sentences.add(sentence_indices[-1])
    if unresolved_sentences and not has_explicit_text:
        for gap, gap_text, sentence_index in zip(gaps, gap_texts, sentence_indices, strict=True):
            if sentence_index in unresolved_sentences or len(gap_text.split()) < 3:
                yield gap


def _find_uppercase_spans(text: str) -> Iterator[Span]:
    """Yield each run of uppercase words, unless all of `text` is uppercase."""
    if text.isupper():
        return
    tokens = re.finditer(r"[^\s,;:\1]+|[,;:\1]", text)
    for is_uppercase, run in groupby(tokens, lambda token: token[0].isupper()):
        words = list(run)
        if is_uppercase and words[-1].end() - words[0].start() > 1:
            yield words[0].start(), words[-1].end()


def _mask_syntax(prompt: str, mask: str) -> str:
    """Replace each character of weights, embeddings and brackets with `mask`, which preserves offsets."""
    return _PROMPT_SYNTAX.sub(lambda match: mask * len(match[0]), prompt)


def find_rendered_text_spans(prompt: str) -> list[Span]:
    """Return the sorted spans of `prompt` that the model may render as text. They can overlap."""
    if len(prompt) > MAX_PROMPT_LENGTH:
        raise ValueError(
            f"The prompt has {len(prompt):,} characters, too many to check. Cut it to {MAX_PROMPT_LENGTH:,}."
        )
    text = _mask_syntax(prompt, " ")
    spans = list(_find_quoted_spans(text))
    characters = list(text)
    for start, end in spans:
        quotation = slice(max(start - 1, 0), end + 1)  # With its marks.
        characters[quotation] = "\1" * len(text[quotation])
    unquoted_text = "".join(characters)
    for start, end in [*_find_cued_spans(unquoted_text), *_find_uppercase_spans(unquoted_text)]:
        spans.append((start, end))
        # The detector is stricter with a few words than with a sentence, so it also gets them without their location.
        if location := _LOCATION_START.search(text, start, end):
            spans.append((start, location.start()))
    trimmed_spans = set()
    for start, end in spans:
        trimmed_start = end - len(text[start:end].lstrip())
        trimmed_end = start + len(text[start:end].rstrip())
        if trimmed_start < trimmed_end:
            trimmed_spans.add((trimmed_start, trimmed_end))
    return sorted(trimmed_spans)


def _find_repetitions(text: str, toxic_spans: list[ToxicSpan]) -> Iterator[ToxicSpan]:
    """Yield every whole-word occurrence in `text` of the words of one of `toxic_spans`."""
    spans_by_words = {
        tuple(map(fold_text, _WORD_OR_SYMBOL.findall(text, span.start, span.end))): span for span in toxic_spans
    }
    matches = list(_WORD_OR_SYMBOL.finditer(text))
    folded_words = tuple(fold_text(match[0]) for match in matches)
    for length in {len(words) for words in spans_by_words if 0 < len(words) <= _MAX_REPEATED_PHRASE_LENGTH}:
        for index in range(len(matches) - length + 1):
            if span := spans_by_words.get(folded_words[index : index + length]):
                yield replace(span, start=matches[index].start(), end=matches[index + length - 1].end())


def _merge_overlapping_spans(toxic_spans: list[ToxicSpan]) -> list[ToxicSpan]:
    """Return sorted, disjoint spans. A merged span has the other fields of its highest-scoring part."""
    merged_spans: list[ToxicSpan] = []
    for span in sorted(toxic_spans):
        if merged_spans and span.start < merged_spans[-1].end:
            previous_span = merged_spans[-1]
            top_span = max(previous_span, span, key=lambda candidate: candidate.score)
            merged_spans[-1] = replace(top_span, start=previous_span.start, end=max(previous_span.end, span.end))
        else:
            merged_spans.append(span)
    return merged_spans


def find_toxic_spans(prompt: str, detector: ToxicityDetector) -> list[ToxicSpan]:
    """Return the sorted, disjoint toxic spans of the rendered text. Replacing one does not break the prompt syntax."""
    text_spans = find_rendered_text_spans(prompt)
    visible_text = _mask_syntax(prompt, " ")
    results = detector([visible_text[start:end] for start, end in text_spans])
    toxic_spans = []
    for (offset, _), result in zip(text_spans, results, strict=True):
        toxic_spans += [replace(span, start=offset + span.start, end=offset + span.end) for span in result]
    masked_text = _QUOTE_MARK.sub(
        lambda mark: "\0" * len(mark[0]) if mark.lastgroup else mark[0], _mask_syntax(prompt, "\0")
    )
    merged_spans = _merge_overlapping_spans([*toxic_spans, *_find_repetitions(masked_text, toxic_spans)])
    # A phrase that contains prompt syntax or a quotation mark is split around it.
    return [
        replace(span, start=part.start(), end=part.end())
        for span in merged_spans
        for part in _REPLACEABLE_TEXT.finditer(masked_text, span.start, span.end)
    ]
