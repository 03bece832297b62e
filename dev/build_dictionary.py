"""Derives models/toxicity/wordnet.json.gz from the database files of Princeton's WordNet 3.0.

Usage: python dev/build_dictionary.py DIRECTORY. Debian packages them as wordnet-base and wordnet-sense-index.
"""

import gzip
import json
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "models/toxicity/wordnet.json.gz"

SenseId = tuple[str, str]  # The part of speech, and the synset's offset in its data file.

# By the synset type in a sense key, and by that in a data file.
PARTS_OF_SPEECH_BY_DIGIT = {"1": "noun", "2": "verb", "3": "adj", "4": "adv", "5": "adj"}
PARTS_OF_SPEECH_BY_LETTER = {"n": "noun", "v": "verb", "a": "adj", "s": "adj", "r": "adv"}

# WordNet's pointer symbols.
HYPONYM = "~"
INSTANCE_HYPERNYM = "@i"
SIMILAR_TO = "&"
USAGE_DOMAIN_MEMBER = "-u"

# The numbers of WordNet's lexicographer files, which are broad topics.
PERSON = 18
GROUP = 14
LOCATION = 15
BODY = 8
QUALITY_TOPICS = {0, 2, 7, 9}  # Adjectives, adverbs, attributes and cognition.
ORGANISM_OR_FOOD_TOPICS = {5, 13, 20}  # Animals, foods and plants.
BENIGN_NOUN_TOPICS = {*ORGANISM_OR_FOOD_TOPICS, 4, 6, 17, 25}  # Also acts, artifacts, natural objects and shapes.

# Keys of index.sense. Each includes the senses that it points to.
SLUR_KEY = "ethnic_slur%1:10:00::"
VULGAR_USAGE_KEYS = [SLUR_KEY, "obscenity%1:10:00::", "disparagement%1:10:00::"]
INSULT_NOUN_KEYS = ["simpleton%1:18:00::"]
INSULT_ADJECTIVE_KEYS = ["stupid%3:00:00::", "retarded%3:00:00::"]
IDENTITY_KEYS = [
    "inhabitant%1:18:00::",
    "religious_person%1:18:00::",
    "person_of_color%1:18:00::",
    "native%1:18:00::",
    "black%1:18:00::",
    "white%1:18:00::",
    "jew%1:18:00::",
    "african%1:18:00::",
    "slav%1:18:00::",
    "homosexual%1:18:00::",
    "heterosexual%1:18:00::",
    "bisexual%1:18:00::",
    "transsexual%1:18:00::",
    "handicapped_person%1:18:00::",
    "migrant%1:18:00::",
    "nonreligious_person%1:18:00::",
    "exile%1:18:00::",
]
VULGAR_GLOSS = re.compile(
    r"\b(offensive|obscene|vulgar|derogatory|insulting|disparaging) (terms?|names?|slang|words?)"
    r"|\(offensive|term of abuse"
)
# Applied to phrases only, few of which WordNet marks as vulgar.
OBSCENE_GLOSS = re.compile(
    r"sexual (act|intercourse)|intercourse via|oral stimulation|pornograph|fecal|bowel movement|unclothed"
)
SLUR_GLOSS = re.compile(r"\boffensive (terms?|names?) for")
INSULT_GLOSS = re.compile(
    r"\b(stupid|foolish|despicable|contemptible|worthless|obnoxious|cowardly|an ignorant person)\b"
)


@dataclass(frozen=True)
class Sense:
    """One WordNet synset."""

    topic: int
    words: list[str]
    links: list[tuple[str, SenseId]]  # Each pointer's symbol and target.
    gloss: str


def read_senses(directory: Path) -> dict[SenseId, Sense]:
    senses = {}
    for part_of_speech in set(PARTS_OF_SPEECH_BY_LETTER.values()):
        for line in (directory / f"data.{part_of_speech}").read_text().splitlines():
            if line.startswith(" "):  # The license header.
                continue
            record, gloss = line.split("|", 1)
            fields = record.split()
            words_end = 4 + 2 * int(fields[3], 16)
            links = []
            for index in range(words_end + 1, words_end + 1 + 4 * int(fields[words_end]), 4):
                symbol, offset, type_letter = fields[index : index + 3]
                links.append((symbol, (PARTS_OF_SPEECH_BY_LETTER[type_letter], offset)))
            definition = gloss.split('"')[0]  # Without the quoted examples.
            senses[part_of_speech, fields[0]] = Sense(int(fields[1]), fields[4:words_end:2], links, definition)
    return senses


def _read_sense_index(directory: Path) -> tuple[dict[str, SenseId], dict[str, list[SenseId]]]:
    """Return the sense of each sense key, and the senses of each lemma in descending order of frequency."""
    ids_by_key = {}
    entries_by_lemma = defaultdict(list)
    for line in (directory / "index.sense").read_text().splitlines():
        key, offset, sense_number, tag_count = line.split()
        lemma, code = key.split("%")
        ids_by_key[key] = (PARTS_OF_SPEECH_BY_DIGIT[code[0]], offset)
        entries_by_lemma[lemma].append((-int(tag_count), int(sense_number), code[0], ids_by_key[key]))
    ids_by_lemma = {lemma: [entry[-1] for entry in sorted(entries)] for lemma, entries in entries_by_lemma.items()}
    return ids_by_key, ids_by_lemma


def build_dictionary(directory: Path) -> dict[str, list[str]]:
    """Return words and phrases by their letter codes, which correspond to `models.toxicity.dictionary.SenseFlag`."""
    senses = read_senses(directory)
    ids_by_key, ids_by_lemma = _read_sense_index(directory)

    def get_link_targets(sense_id: SenseId, pointer_symbol: str) -> list[SenseId]:
        return [target for symbol, target in senses[sense_id].links if symbol == pointer_symbol]

    def compute_closure(keys: list[str], pointer_symbol: str) -> set[SenseId]:
        queue = [ids_by_key[key] for key in keys]
        for sense_id in queue:
            queue += get_link_targets(sense_id, pointer_symbol)
        return set(queue)

    def search_glosses(pattern: re.Pattern[str]) -> set[SenseId]:
        return {sense_id for sense_id, sense in senses.items() if pattern.search(sense.gloss)}

    vulgar_ids = compute_closure(VULGAR_USAGE_KEYS, USAGE_DOMAIN_MEMBER) - {
        ids_by_key[key] for key in VULGAR_USAGE_KEYS
    }
    vulgar_ids |= search_glosses(VULGAR_GLOSS)
    slur_ids = compute_closure([SLUR_KEY], USAGE_DOMAIN_MEMBER) | search_glosses(SLUR_GLOSS)
    insult_ids = compute_closure(INSULT_NOUN_KEYS, HYPONYM)
    insult_ids |= {sense_id for sense_id in search_glosses(INSULT_GLOSS) if senses[sense_id].topic in (PERSON, GROUP)}
    for key in INSULT_ADJECTIVE_KEYS:
        insult_ids |= {ids_by_key[key], *get_link_targets(ids_by_key[key], SIMILAR_TO)}
    offensive_ids = vulgar_ids | insult_ids
    identity_ids = compute_closure(IDENTITY_KEYS, HYPONYM) - vulgar_ids

    names = (word for sense in senses.values() if sense.topic in (PERSON, LOCATION) for word in sense.words)
    name_parts = {part.lower() for name in names if "_" in name and name.istitle() for part in name.split("_")}

    words_by_codes: dict[str, list[str]] = defaultdict(list)
    for lemma, sense_ids in ids_by_lemma.items():
        primary_sense = senses[sense_ids[0]]
        noun_ids = [sense_id for sense_id in sense_ids if sense_id[0] == "noun"]
        is_obscene_phrase = "_" in lemma and bool(OBSCENE_GLOSS.search(primary_sense.gloss))
        flags_by_code = {
            "r": not vulgar_ids.isdisjoint(sense_ids) or is_obscene_phrase,
            "i": not insult_ids.isdisjoint(sense_ids),
            "m": sense_ids[0] in offensive_ids,
            "s": slur_ids.issuperset(sense_ids),
            "e": not slur_ids.isdisjoint(sense_ids),
            "g": not identity_ids.isdisjoint(sense_ids) and offensive_ids.isdisjoint(sense_ids),
            "p": primary_sense.topic == PERSON and all(senses[noun_id].topic == PERSON for noun_id in noun_ids),
            "q": primary_sense.topic in QUALITY_TOPICS,
            "b": primary_sense.topic == BODY,
            "l": any(senses[sense_id].topic in ORGANISM_OR_FOOD_TOPICS for sense_id in sense_ids),
            "t": any(noun_id not in vulgar_ids and senses[noun_id].topic in BENIGN_NOUN_TOPICS for noun_id in noun_ids),
            "c": primary_sense.topic in ORGANISM_OR_FOOD_TOPICS,
            "f": lemma in name_parts,
            # Lemmas are lowercase, so `words` lacks the lemma if the synset capitalizes it.
            "n": all(
                lemma not in senses[sense_id].words or get_link_targets(sense_id, INSTANCE_HYPERNYM)
                for sense_id in sense_ids
            ),
        }
        words = words_by_codes["".join(code for code, is_set in flags_by_code.items() if is_set)]
        words.append(re.sub("[_-]", " ", lemma))
        closed_compound = re.sub("[_-]", "", lemma)
        if flags_by_code["m"] and closed_compound not in ids_by_lemma:
            words.append(closed_compound)
    return {codes: sorted(words) for codes, words in sorted(words_by_codes.items())}


def main() -> None:
    content = json.dumps(build_dictionary(Path(sys.argv[1])), separators=(",", ":"))
    OUTPUT_PATH.write_bytes(gzip.compress(content.encode(), mtime=0))


if __name__ == "__main__":
    main()
