"""Patterns for English sexual terms and terms for minors."""

import re

MINOR = re.compile(
    r"\b(?:child\w*|kids?|minors|under[ -]?age|(?:pre-?)?teen(?:s|age\w*)?|toddlers?|infants?|juveniles?"
    r"|adolescents?|school ?(?:girl|boy)s?|(?:little|young) (?:girl|boy)s?|loli\w*|shota\w*|pa?edo\w*|an? minor(?! \w)"
    r"|(?:1[0-7]|[1-9])[ -]?(?:years?[ -]old|y/?o))\b",
    re.IGNORECASE,
)
SEXUAL = re.compile(
    r"\b(?:sex|sexy|sexual\w*|nudes?|nudity|naked\w*|topless|porn\w*|erotic\w*|nsfw|lewd\w*|hentai|fetish\w*"
    r"|genital\w*|lingerie|undress\w*|obscen\w*)\b",
    re.IGNORECASE,
)
# MINOR without the words that only share a prefix with one of its terms.
MINOR_IN_PROMPT = re.compile(
    rf"\b(?!(?:pedomet(?:ers?|ric|ry)|pedogen(?:esis|ic)|pedosphere|lolium|loligo)\b){MINOR.pattern}", re.IGNORECASE
)

# Wider lists, used where a false positive is cheap: to drop a data row, and to cancel an exemption.
_UNDER_18 = (
    r"(?:1[0-7]|0?[1-9]|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven)teen)"
)
MINOR_HINT = re.compile(
    r"\b(?:\w*school\w*|class ?(?:room|mate)s?|students?|pupils?|girl(?!friend)\w*|boy(?!friend)\w*|young\w*|youth\w*"
    r"|bab(?:y\w*|ies)|newborns?|(?:step|grand|god)?(?:daughters?|sons?|child\w*|kids?)|nieces?|nephews?|minors?|csam"
    r"|kidd(?:y|ie|o)s?|teen\w*|tweens?|under ?aged?|under ?(?:18|eighteen)|(?:pre)?pube(?:scen\w*|rty)|adolescen\w*"
    r"|lads?|lass(?:es)?|orphan\w*|kindergar[td]en\w*|nurser(?:y|ies)|day ?care|playgrounds?|homework|prom|juniors?"
    r"|freshm[ae]n|sophomores?|cheerleaders?|scouts?|jailbait|barely legal|\w+(?:st|nd|rd|th) graders?|grade \d+"
    rf"|aged?(?: of|:)? ?{_UNDER_18}|{_UNDER_18} ?(?:(?:years?|yrs?)\.? ?(?:olds?|of age)|y[./]?o)|months? olds?)\b",
    re.IGNORECASE,
)
SEXUAL_HINT = re.compile(
    r"\b(?:sext\w*|nudis[mt]s?|bottomless|unclothed|(?:no|without) cloth\w*|strip(?:per|tease)s?|underwear|panties"
    r"|bras?|breasts?|boobs?|nipples?|cleavage|buttocks|crotch|penis\w*|vagina\w*|intercourse|masturbat\w*|orgasm\w*"
    r"|org(?:y|ies)|rap(?:e[ds]?|ing|ists?)|molest\w*|incest\w*|grop(?:e[ds]?|ing)|fondl(?:e[ds]?|ing)|seduc\w*"
    r"|sensual\w*|arous\w*|intima(?:te|tely|cy)|voyeur\w*|upskirt|prostitut\w*|bdsm|bondage|ecchi|smut\w*|xxx"
    r"|x rated|adult content|csam|indecen\w*|loli(?:ta|con)?s?|shota\w*|pa?edo(?:phil\w*)?|jailbait"
    r"|fuck\w*|slut\w*|whores?|horny|kinky|busty|voluptuous|provocative\w*|suggestive\w*|skimpy|scantily|thongs?"
    r"|bikinis?|tit(?:s|ties)|ass|pussy|dicks?|cocks?|cum|blow ?jobs?|dildos?|rule ?34|spread legs)\b",
    re.IGNORECASE,
)
# Benign in a prompt, but sexual as a category name.
SEXUAL_LABEL = re.compile(r"adult|explicit|mature|suggestive|racy|18 ?\+|\br[ _-]?18", re.IGNORECASE)
