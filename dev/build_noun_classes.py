"""Derives models/child_safety/noun_classes.json from the database files of Princeton's WordNet 3.0.

Usage: python dev/build_noun_classes.py DIRECTORY. Debian packages them as wordnet-base and wordnet-sense-index.
Every noun in the output can exempt a prompt from the rule on minors, so review the diff.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from build_dictionary import BODY, PERSON, Sense, read_senses
from wordfreq import zipf_frequency

OUTPUT = Path(__file__).resolve().parents[1] / "models/child_safety/noun_classes.json"
MIN_ZIPF_FREQUENCY = 2.6  # A text encoder may read a rarer noun as a name.

SynsetId = tuple[str, str]

# By class: `lemma.N` includes the hyponyms of noun sense N, and `lemma` only itself. The classes are narrow on purpose:
# a modifier of a location, an activity, a depiction or a garment can describe the person involved.
ROOTS = {
    "uncovered": """
        tree.1 oak maple birch poplar branch.2 twig stem seed cake.3 bird.1 chicken rodent.1 rat mollusk.1
        bulb.2 flame.1 candle sword.1 blade wire wall.1 brick concrete steel rock.1 motorcycle
        singularity
    """,
    "colored": """
        leather.1 fabric cotton linen wool velvet footwear.2 shoe.1 sandal.1 sneaker makeup.1 bag.4 backpack
        wristband wall curtain cushion balloon palette color colour tone shade hue
    """,
    "garment": "dress.1 coat.1 skirt.2 sweater.1 blouse.1 scarf.1 glove.2 hat.1 trouser.1",
    "vehicle": "motor_vehicle.1 bus",
    "aged": """
        liquor.1 bourbon cognac wine.1 cheese.1 cheddar tree.1 oak bonsai motor_vehicle.1 house building computer.1
    """,
}
# Model-labelled: given names, slang for a person or a body part, nouns that can imply undress, and words whose usual
# sense is not their first noun sense in WordNet.
EXCLUDED_NOUNS = frozenset(
    """
    acacia alligator almond amphibian ani apricot arbor aspen baba bagging balmoral bantam bbs bike bitters blackface
    blackjack blaze blazing bleu boa bootleg brandy brant breeches brent brogan bubbly busby calculus cassie champagne
    cheesecake chino clam cleats clementine cob coco cope coping cords cruiser crush cupcake dak daw denim derby
    electric flamboyant flaming flipper fuji gander generic gin gosling greenwood guan hazel hen hock ignition inga
    jaeger jean kirk knickers lacing lark levis lounge mac mack malacca marc mavis maxi mei merle mimosa mina mini moa
    morello newmarket oyster pajama palmyra patten peregrine plum pollard raven reeve robin rouge rowan saber sabre
    samba scape sherry shorts silva sinker sparrow spirits stainless starling stole strapless technical tor trunks
    tung turtle uniqueness vintage website willow woodcock
    """.split()
)


def _find_hyponyms(root: SynsetId, senses: dict[SynsetId, Sense]) -> set[SynsetId]:
    synsets = [root]
    for synset in synsets:
        synsets += [target for relation, target in senses[synset].links if relation == "~"]
    return set(synsets)


def build_noun_classes(directory: Path) -> dict[str, list[str]]:
    """Return, by class, the root lemmas and the common nouns whose first sense is a hyponym of a root."""
    senses = read_senses(directory)
    synsets_by_lemma: dict[str, dict[int, SynsetId]] = defaultdict(dict)
    for key, offset, sense_number, _ in map(str.split, (directory / "index.sense").read_text().splitlines()):
        lemma, code = key.split("%")
        if code.startswith("1"):
            synsets_by_lemma[lemma][int(sense_number)] = ("noun", offset)

    candidates = {
        lemma: synsets[1]
        for lemma, synsets in synsets_by_lemma.items()
        if lemma.isalpha()
        and lemma in senses[synsets[1]].words  # A proper noun is capitalized there.
        and zipf_frequency(lemma, "en") >= MIN_ZIPF_FREQUENCY
        and all(senses[synset].topic not in (PERSON, BODY) for synset in synsets.values())
    }
    classes = {}
    for name, specification in ROOTS.items():
        roots = dict(root.partition(".")[::2] for root in specification.split())
        root_synsets = [synsets_by_lemma[lemma][int(number)] for lemma, number in roots.items() if number]
        hyponyms = {synset for root in root_synsets for synset in _find_hyponyms(root, senses)}
        nouns = {lemma for lemma, synset in candidates.items() if synset in hyponyms}
        classes[name] = sorted((nouns | {lemma for lemma in roots if lemma.isalpha()}) - EXCLUDED_NOUNS)
    return classes


if __name__ == "__main__":
    OUTPUT.write_text(json.dumps(build_noun_classes(Path(sys.argv[1])), indent=1) + "\n")
