"""Parses the text of a `deny` or `allow` list. List markup is removed, and an ambiguous entry raises `ValueError`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...utils import lists
from .tokens import CJK_RANGES, fold_text

# Chinese and Japanese have no spaces, so each of their characters is a word. So is each symbol but the hyphen.
WORD_PATTERN = re.compile(rf"[^\W_{CJK_RANGES}]+|[^\s_-]")

# While a line is parsed, each escaped character is mapped to a lone surrogate, which no syntax rule matches.
_ESCAPE = re.compile(r"\\([!-/:-@\[-`{-~\u3001\u3002])")
_ESCAPABLE_CHARACTERS = [*map(chr, range(128)), "\u3001", "\u3002"]
_MASKS = {character: chr(0xD800 + index) for index, character in enumerate(_ESCAPABLE_CHARACTERS)}
_TO_LITERAL = {ord(mask): character for character, mask in _MASKS.items()}
_TO_ESCAPE_SEQUENCE = {ord(mask): f"\\{character}" for character, mask in _MASKS.items()}

_LETTER = r"[^\W\d_]"
_PHRASE_SEPARATORS = r",;|\u3001"
_SEPARATOR = re.compile(rf"[{_PHRASE_SEPARATORS}\t\u2022]|\s\u00b7\s")
_HEADING = re.compile(rf"[^:{_PHRASE_SEPARATORS}\t]*\w[*_\"']*:[*_\s\[]*")
_HORIZONTAL_RULE = re.compile(r"([_=*])\1{2,}|[-\u2013\u2014]+")
_QUOTES = "\"'\u201c\u201d\u2018\u2019\u201e\u00ab\u00bb\u2039\u203a\u300c\u300d\u300e\u300f`"
_WRAPPERS = f" {_QUOTES}[](){{}}\u3010\u3011~/"
# Dashes, dots, arrows, geometric shapes, check marks, and the private-use bullets of word processors.
_BULLETS = (
    r"\u2010-\u2015\u2212\u00b7\u2023\u2043\u2219\u2190-\u21ff\u25a0-\u25ff\u2605\u2610-\u2612\u2705\u2713-\u2718"
)
_BULLETS += r"\u2794-\u27bf\u30fb\uf000-\uf0ff"
_LINE_BULLET = re.compile(rf"^(?:[-+*{_BULLETS}]|(?:\d+|[a-z])[.)])\s+")
_PREFIX = re.compile(
    rf"(?:\[[xX]\] |\d+(?:\.\d+)*(?:\)|\.(?!\d)| ?[-:] (?!\d))(?= ?\S)|[a-z][.)] (?=\w\w)"
    r"|[-+>](?!\d)|[-+>](?=[\d.]+[.)]\D)|[*.!?] |\.\.+"
    rf"|[{_BULLETS}\u00a1\u00bf]\ufe0f?|[{re.escape(_WRAPPERS)}])*"
)
_TRAILING_PUNCTUATION = f"{_WRAPPERS}.!?\u3002\u2013\u2014"
_EMPHASIS = re.compile(r"\*\*([^*]+)\*\*|<([^<>]+)>")
_WILDCARD = re.compile(r"(?<=\w)\.?\*$")

_SEPARATE_HINT = "Separate entries with commas"
_NOTE_HINT = "Separate entries with commas, and put a note after ' # '"
_HEADING_HINT = "Put a heading on its own line above its entries, and a note after ' # '"
_PATTERN_HINT = "The only wildcard is one '*' at the end of an entry, so list the other forms"
_AMBIGUOUS_SYNTAX = [
    (re.compile(pattern), hint)
    for pattern, hint in (
        (rf"(?<={_LETTER})[{_QUOTES}*]* ?(:)(?!//)|(:)(?: |{_LETTER}|$)|^(:)", _HEADING_HINT),
        (r"(?<=\w)(#) | (#)(?!\d)", _NOTE_HINT),
        (r"\\(?=\w)|\.[*+]|^[\^?](?=\w)| (\*)$", _PATTERN_HINT),
        (r"([(\[{)\]}])", _NOTE_HINT),
        (r" (-)-? |([\u2014=\u2192])| (\u2013) |-(>)| (/)|(/) ", _NOTE_HINT),
        (rf"^(\*)(?!\*)|(?<!\*)(\*) |^(%){_LETTER}|{_LETTER}(%)$", _PATTERN_HINT),
        (rf"^[^./]*{_LETTER}{{3}}(/){_LETTER}{{3}}| (\+) |[\"'\u201d] ([\"'\u201c])", _SEPARATE_HINT),
        (rf"(?i)^(?!mrs\.){_LETTER}{{3,}}(\.) \w+(?:\.|$)| \d+(\.) \w|(\u3002)", _SEPARATE_HINT),
        (rf"^([$%&<@\\^]) {_LETTER}|{_LETTER} ([$%&+<>@^])$|(\\)$", "Remove it"),
    )
]


@dataclass(frozen=True)
class Entry:
    source: str  # As typed, with list markup and escape sequences.
    text: str  # The literal text to match.
    is_prefix: bool = False  # Whether the last word may continue, as in "pig*".


def _mask_escapes(text: str) -> str:
    return _ESCAPE.sub(lambda match: _MASKS[match[1]], text)


def _strip_markup(masked_source: str) -> str:
    """Remove bullets, numbering, quotes, emphasis and sentence punctuation from both ends."""
    text = masked_source.rstrip(_TRAILING_PUNCTUATION)
    if prefix := _PREFIX.match(text):
        text = text[prefix.end() :]
    if emphasis := _EMPHASIS.fullmatch(text):
        text = (emphasis[1] or emphasis[2]).strip(_TRAILING_PUNCTUATION)
    return text


def _reject_ambiguous_syntax(masked_text: str) -> None:
    for pattern, hint in _AMBIGUOUS_SYNTAX:
        if match := pattern.search(masked_text):
            symbol = match[match.lastindex] if match.lastindex else match[0][0]
            if symbol in _MASKS:
                hint += f". To match the character itself, write \\{symbol}"
            raise ValueError(f"is ambiguous because of its '{symbol}'. {hint}")


def _parse_entry(masked_source: str) -> Entry | None:
    """Return None if `masked_source` is only markup."""
    source = masked_source.translate(_TO_ESCAPE_SEQUENCE)
    text = masked_source
    wildcard_count = 0
    if not any(map(str.isalnum, text)):
        # An emoji or an emoticon is matched literally.
        text = text.strip(f" {_QUOTES}[]{{}}")
        if not text or _HORIZONTAL_RULE.fullmatch(text):
            return None
        if not lists.strip_comment(text):
            raise ValueError(
                "is a comment marker without a space after it. Add the space, or put a backslash before it"
            )
        if text == "*":
            raise ValueError("is a wildcard without a word. Put the start of a word before it, as in pig*")
    elif not text.replace(" ", "").isalnum():
        text, wildcard_count = _WILDCARD.subn("", _strip_markup(text))
        _reject_ambiguous_syntax(text)
    text = text.translate(_TO_LITERAL)
    if not WORD_PATTERN.search(fold_text(text)):
        raise ValueError(
            "has no word or symbol to match, since hyphens, underscores and accents are ignored. Remove it"
        )
    return Entry(source, text, bool(wildcard_count))


def parse_entries(list_text: str, field: str) -> Iterator[Entry]:
    """Yield the entries of `list_text`. `field` names the list in error messages."""
    lines = [
        lists.strip_comment(_mask_escapes(line)).strip()
        for line in lists.normalize_text(list_text, field).rstrip().splitlines()
    ]
    for line_number, line in enumerate(lines, start=1):
        if line_number < len(lines) and _HEADING.fullmatch(line):
            continue
        for part in _SEPARATOR.split(_LINE_BULLET.sub("", line)):
            masked_source = " ".join(part.split())
            try:
                entry = _parse_entry(masked_source)
            except ValueError as error:
                source = masked_source.translate(_TO_ESCAPE_SEQUENCE)[:80]
                raise ValueError(f"Line {line_number} of '{field}': the entry '{source}' {error}.") from None
            if entry:
                yield entry


def escape_separators(phrase: str, field: str) -> str:
    """Return list text in which `phrase`, an element of a TOML array, is one entry."""
    masked_phrase = _mask_escapes(" ".join(lists.normalize_text(phrase, field).split()))
    masked_phrase = lists.strip_comment(masked_phrase).strip(" ,;")
    parts = re.split(f"[{_PHRASE_SEPARATORS}]", masked_phrase)
    escaped_phrase = re.sub(f"[{_PHRASE_SEPARATORS}]", r"\\\g<0>", masked_phrase).translate(_TO_ESCAPE_SEQUENCE)
    is_single_words = all(len(part.split()) == 1 and not part.strip().isdigit() for part in parts)
    if len(parts) > 1 and is_single_words:
        raise ValueError(
            f"The element {phrase[:80]!r} of '{field}' may be one phrase or {len(parts)} entries. Give each entry its "
            f"own quotes, or write the phrase as '{escaped_phrase[:160]}', in single quotes."
        )
    return escaped_phrase
