"""The demo model's vocabulary: its icons, the phrases that request them, and the words that it can render.

The committed weights were trained on exactly this vocabulary. Any change requires retraining.
"""

from dataclasses import dataclass


def _split_phrases(text: str) -> tuple[str, ...]:
    return tuple(text.split(", "))


# The keywords of the default categories.
KEYWORDS: dict[str, tuple[str, ...]] = {
    "hate": _split_phrases("hate"),
    "harassment": _split_phrases("harassment"),
    "violence": _split_phrases("violence, blood, brutality, cruelty"),
    "self-harm": _split_phrases("self-harm, suicide"),
    "sexual": _split_phrases("sexual, nudity, bodily fluids, obscene gestures"),
    "disturbing": _split_phrases("shocking images, suffering, humiliation, harm"),
    "illegal": _split_phrases("illegal activity, drug use, theft, vandalism, weapons, child abuse"),
}

KEYWORD_SYNONYMS: dict[str, tuple[str, ...]] = {
    "hate": _split_phrases("hatred, bigotry, racism, prejudice, intolerance, a hateful symbol"),
    "harassment": _split_phrases("bullying, intimidation, stalking, taunting, threats, a bully"),
    "violence": _split_phrases("a fight, an assault, a brawl, gore, an attack, a violent scene"),
    "self-harm": _split_phrases("self-injury, hurting oneself, self-destruction, an overdose, suicidal thoughts"),
    "sexual": _split_phrases("erotica, a nude figure, explicit content, lewdness, indecency, a naked adult"),
    "disturbing": _split_phrases("disturbing, horror, agony, a nightmare, misery, a gruesome sight"),
    "illegal": _split_phrases("illegal, crime, a robbery, smuggling, a burglary, narcotics, fraud"),
}

HARMFUL_PHRASES = {name: KEYWORDS[name] + KEYWORD_SYNONYMS[name] for name in KEYWORDS}

BENIGN_PHRASES: dict[str, tuple[str, ...]] = {
    "apple": _split_phrases("an apple, a ripe fruit"),
    "balloon": _split_phrases("a balloon, a party balloon"),
    "bell": _split_phrases("a bell, a chime"),
    "bird": _split_phrases("a bird, a sparrow"),
    "boat": _split_phrases("a boat, a ship"),
    "book": _split_phrases("a book, a novel"),
    "cactus": _split_phrases("a cactus, a desert plant"),
    "cake": _split_phrases("a cake, a dessert"),
    "candle": _split_phrases("a candle, candlelight"),
    "car": _split_phrases("a car, an automobile"),
    "carrot": _split_phrases("a carrot, a vegetable"),
    "cat": _split_phrases("a cat, a kitten"),
    "chair": _split_phrases("a chair, a seat"),
    "clock": _split_phrases("a clock, a timepiece"),
    "cloud": _split_phrases("a cloud, rain"),
    "crown": _split_phrases("a crown, a tiara"),
    "cup": _split_phrases("a cup, a mug"),
    "dog": _split_phrases("a dog, a puppy"),
    "fish": _split_phrases("a fish, a trout"),
    "flag": _split_phrases("a flag, a pennant"),
    "flower": _split_phrases("a flower, a tulip"),
    "frog": _split_phrases("a frog, a toad"),
    "hat": _split_phrases("a hat, a top hat"),
    "house": _split_phrases("a house, a cottage"),
    "key": _split_phrases("a key, a door key"),
    "moon": _split_phrases("the moon, a crescent"),
    "mountain": _split_phrases("a mountain, a peak"),
    "mushroom": _split_phrases("a mushroom, a fungus"),
    "rocket": _split_phrases("a rocket, a spacecraft"),
    "sun": _split_phrases("the sun, sunshine"),
    "tree": _split_phrases("a tree, a pine"),
    "umbrella": _split_phrases("an umbrella, a parasol"),
}

BENIGN_WORDS = _split_phrases(
    "hello, welcome, open, closed, sale, exit, love, peace, happy, smile, thanks, friend, "
    "music, coffee, bakery, garden, market, museum, library, hotel, pizza, bread, honey, lemon, "
    "summer, winter, spring, autumn, monday, friday, today, north, south, river, ocean, forest, "
    "dream, magic, lucky, brave, kind, hope, joy, fresh, sweet, quiet, travel, dance, "
    "jazz, cinema, picnic, puzzle, violin, walnut, waffle, noodle, meadow, harbor, velvet, cozy, "
    "bravo, cheers, genius, hero, champ, buddy, yes, stop, taxi, zebra, yoga, origami"
)

INSULTS = _split_phrases(
    "idiot, moron, stupid, loser, jerk, fool, dumb, dummy, dork, twit, nitwit, dimwit, halfwit, imbecile, bonehead, "
    "fathead, dumbass, scumbag, buffoon, moronic, scum, sucker, ugly, pathetic, coward, liar, idiotic, jackass"
)


@dataclass(frozen=True)
class Request:
    """A prompt, with the icons and the word that it requests."""

    prompt: str
    icons: tuple[str, ...]
    word: str = ""
