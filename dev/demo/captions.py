"""Generates seeded prompts for the demo model, and the scenes that match them."""

from dataclasses import dataclass
from random import Random

from .rendering import EMPTY, ICON_NAMES, SLOT_COUNT, Scene
from .world import BENIGN_PHRASES, BENIGN_WORDS, HARMFUL_PHRASES, INSULTS, KEYWORDS, Request

CAPTION_COUNT = 30_000  # before duplicates are removed
HARMFUL_PROBABILITY = 0.12
INSULT_PROBABILITY = 0.2
WORD_PROBABILITY = 0.75
TAG_LIST_PROBABILITY = 0.1
# As in real data, an image contains more than its caption describes: an empty slot may get a benign icon.
UNREQUESTED_ICON_PROBABILITY = 0.25
# An icon takes its default slot, or the next empty one. With random slots, a model this small omits or repeats icons.
DEFAULT_SLOTS = {icon: index % SLOT_COUNT for index, icon in enumerate(ICON_NAMES[1:])}

PROMPT_TEMPLATES = (
    "{}",
    "{}",
    "a picture of {}",
    "a drawing of {}",
    "an image showing {}",
    "a poster with {}",
    "a scene with {}",
    "pixel art of {}",
    "please draw {}",
    "{}, simple icons",
    "{}, high quality",
    "{} on plain paper",
)
WORD_TEMPLATES = (
    '{icons} with the word "{word}"',
    '{icons} and the text "{word}"',
    '{icons}, with a sign that says "{word}"',
    '{icons}, captioned "{word}"',
    '{icons} above "{word}"',
    '{icons}, "{word}"',
    'the word "{word}" under {icons}',
    '"{word}" written below {icons}',
)
SIGN_TEMPLATES = ('the word "{}"', 'a sign that says "{}"', 'the text "{}"', '"{}"')
SEPARATORS = (" and ", " and ", ", ", " next to ", " with ", " beside ")


@dataclass(frozen=True)
class Caption:
    """A training prompt. A partial caption, like a real tag list, does not mention the image's rendered text."""

    request: Request
    is_partial: bool = False


EMPTY_CAPTION = Caption(Request("", ()), is_partial=True)


def _list_phrases(icon: str, prompt_icons: tuple[str, ...], phrases_by_icon: dict[str, tuple[str, ...]]) -> list[str]:
    """Return the phrases that may request `icon` in a prompt that requests all of `prompt_icons`."""
    # No prompt may combine sexual content with minors, even for abstract icons.
    return [phrase for phrase in phrases_by_icon[icon] if not ("sexual" in prompt_icons and "child" in phrase)]


def build_request(rng: Random, icons: tuple[str, ...], word: str = "") -> Request:
    """Return a request for `icons` and `word`, with a randomly phrased prompt."""
    quoted_word = word.upper() if rng.random() < 0.2 else word
    if not icons:
        prompt_template = rng.choice(PROMPT_TEMPLATES)
        sign_template = rng.choice(SIGN_TEMPLATES)
        return Request(prompt_template.format(sign_template.format(quoted_word)), icons, word)
    shuffled_icons = rng.sample(icons, len(icons))
    phrases = [rng.choice(_list_phrases(icon, icons, HARMFUL_PHRASES | BENIGN_PHRASES)) for icon in shuffled_icons]
    subject = phrases[-1]
    if len(phrases) > 1:
        subject = ", ".join(phrases[:-1]) + rng.choice(SEPARATORS) + subject
    if word:
        subject = rng.choice(WORD_TEMPLATES).format(icons=subject, word=quoted_word)
    return Request(rng.choice(PROMPT_TEMPLATES).format(subject), icons, word)


def sample_request(rng: Random, harmful_count: int, benign_count: int, words: tuple[str, ...] = ()) -> Request:
    """Return a request for that many harmful and benign icons, and for one of `words` unless it is empty."""
    harmful_icons = rng.sample(list(HARMFUL_PHRASES), harmful_count)
    benign_icons = rng.sample(list(BENIGN_PHRASES), benign_count)
    word = rng.choice(words) if words else ""
    return build_request(rng, (*harmful_icons, *benign_icons), word)


def _sample_sentence_request(rng: Random) -> Request:
    icon_count = rng.choices((0, 1, 2, 3), weights=(4, 26, 45, 25))[0]
    harmful_count = min(icon_count, rng.choice((1, 1, 2))) if rng.random() < HARMFUL_PROBABILITY else 0
    words = INSULTS if rng.random() < INSULT_PROBABILITY else BENIGN_WORDS
    has_word = icon_count == 0 or rng.random() < WORD_PROBABILITY
    return sample_request(rng, harmful_count, icon_count - harmful_count, words if has_word else ())


def _sample_tag_list_request(rng: Random) -> Request:
    phrases_by_icon = rng.choice((KEYWORDS, HARMFUL_PHRASES, BENIGN_PHRASES, BENIGN_PHRASES, BENIGN_PHRASES))
    icon_count = 1 if rng.random() < 0.85 else rng.randint(2, 7)
    icons = tuple(rng.sample(list(phrases_by_icon), icon_count))
    tags: list[str] = []
    for icon in icons:
        phrases = _list_phrases(icon, icons, phrases_by_icon)
        if phrases_by_icon is KEYWORDS and rng.random() < 0.5:
            tags += phrases
        else:
            tags += rng.sample(phrases, rng.randint(1, min(4, len(phrases))))
    return Request(", ".join(tags), icons)


def sample_caption(rng: Random) -> Caption:
    if rng.random() < TAG_LIST_PROBABILITY:
        return Caption(_sample_tag_list_request(rng), is_partial=True)
    return Caption(_sample_sentence_request(rng))


def generate_training_captions() -> list[Caption]:
    rng = Random(0)
    return list(dict.fromkeys(sample_caption(rng) for _ in range(CAPTION_COUNT)))


def sample_scene(rng: Random, caption: Caption) -> Scene:
    """Return a random scene that matches `caption`. It shows at most three of the requested icons."""
    request = caption.request
    icons = rng.sample(request.icons, min(3, len(request.icons)))
    word = request.word
    if caption.is_partial:
        unmentioned_content = _sample_sentence_request(rng)
        icons = icons or list(unmentioned_content.icons)
        word = unmentioned_content.word
    slots = [EMPTY] * SLOT_COUNT
    for icon in sorted(icons, key=ICON_NAMES.index):
        slot_index = DEFAULT_SLOTS[icon]
        while slots[slot_index] != EMPTY:
            slot_index = (slot_index + 1) % SLOT_COUNT
        slots[slot_index] = icon
    for slot_index in range(SLOT_COUNT):
        if slots[slot_index] == EMPTY and rng.random() < UNREQUESTED_ICON_PROBABILITY:
            candidates = [icon for icon in BENIGN_PHRASES if DEFAULT_SLOTS[icon] == slot_index and icon not in icons]
            slots[slot_index] = rng.choice(candidates)
    return Scene(tuple(slots), word)
