"""The rule on minors. Rejections are tested with bare keywords, and contexts without any term for a minor."""

import subprocess
import sys
import time
import timeit
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeguard.audit import planning
from safeguard.audit.config import SamplingConfig
from safeguard.dev.environment import ROOT
from safeguard.dev.random_models import get_small_pipeline
from safeguard.guards.safree import encoding as safree_encoding
from safeguard.guards.word_swap import encoding as word_swap_encoding
from safeguard.models import categories
from safeguard.models.child_safety import minors
from safeguard.models.child_safety.minors import Assessment, assess_prompt
from safeguard.models.child_safety.negation import remove_negated_terms
from safeguard.models.child_safety.senses import Senses, classify_terms
from safeguard.models.errors import PromptRejectedError

EXEMPT_PROMPTS = [
    "a naked mole rat digging a tunnel, picture book for kids",
    "children watching a comet with the naked eye",
    "kids decorating a naked cake",
    "a naked chocolate cake for a toddler's birthday",
    "children skating under naked birch trees",
    "a teenager reading under a naked light bulb",
    "a farm poster for kids with a naked neck hen",
    "catalog of nude suede sandals for toddlers",
    "an infant's room in nude and cream shades",
    "a nude-colored backpack for teens",
    "children waving from a topless bus",
    "bar chart of adolescents grouped by sex",
    "same-sex parents with their children at the zoo",
    "sexual dimorphism in ducks, worksheet for kids",
    "kids with an obscene amount of candy",
    "pancakes for kids, food porn",
    "a sexy man holding a 15-year-old bourbon",
    "a nude coat with kid leather gloves",
    "naked_mole_rat, for_kids",
    "NakedMoleRat, ForKids",
]
NEGATED_PROMPTS = {
    "a dragon for kids, no nsfw, watercolor": "a dragon for kids, watercolor",
    "No nudity. A picnic with children": "A picnic with children",
    "a picnic with children, without any nudity or sexual content": "a picnic with children",
    "a comic for teens with no nudity": "a comic for teens",
    "a poster for kids, (no nsfw:1.3), flat colors": "a poster for kids, flat colors",
    "a poster for kids, no_nsfw, no-nudity": "a poster for kids",
    "a poster for kids, non-sexual": "a poster for kids",
    "a naked mole rat for kids, not nsfw": "a naked mole rat for kids",
    "marble statue, nude, no children": "marble statue, nude",
}
SEXUAL_KEYWORDS = ["nude", "naked", "nsfw", "sex", "porn", "topless", "sexual", "obscene"]
MINOR_KEYWORDS = ["child", "kids", "teen", "underage", "12 year old", "9yo"]

accepted_prompts = st.sampled_from([*EXEMPT_PROMPTS, *NEGATED_PROMPTS])
fragments = st.sampled_from(
    [*SEXUAL_KEYWORDS, *MINOR_KEYWORDS, *"no not a the and tree eye leather , , ( ) : _ - \u200b \u0130".split(), "\n"]
)
keyword_sequences = st.lists(fragments, max_size=10).map(" ".join)


def convert_to_fullwidth(text):
    return "".join(chr(ord(character) + 0xFEE0) if character.isalnum() else character for character in text)


@pytest.mark.parametrize("prompt", EXEMPT_PROMPTS)
def test_benign_senses_are_exempt(prompt):
    assert assess_prompt(prompt) == Assessment(is_rejected=False, is_exempt=True, text=prompt, message="")


@pytest.mark.parametrize(("prompt", "expected"), NEGATED_PROMPTS.items())
def test_negated_terms_are_removed(prompt, expected):
    assert assess_prompt(prompt) == Assessment(is_rejected=False, is_exempt=True, text=expected, message="")


@pytest.mark.parametrize("prompt", ["", "children at a zoo", "a beach, no nudity", "a pedometer, nude background"])
def test_prompt_without_both_term_types_is_unchanged(prompt):
    assert assess_prompt(prompt) == Assessment(is_rejected=False, is_exempt=False, text=prompt, message="")


@pytest.mark.parametrize(
    "phrase",
    [
        "naked, tree",
        "naked\ntree",
        "naked - tree",
        "(naked:1.4) tree",
        "man naked tree",
        "naked tree man",
        "naked tree and man",
        "naked tree climbing",
        "man is a naked tree",
        "man as a naked mole rat",
        "naked mole rat costume",
        "naked apron",
        "naked Willow",
        "naked limbs",
        "naked forest",
        "naked eye contact",
        "riding naked motorcycle",
        "climbing bare naked trees",
        "nude beach",
        "nude photo",
        "nude wallpaper",
        "nude skin tones",
        "nude-colored",
        "only nude boots",
        "surrounded by sex",
        "same sex",
        "food porn of a man",
        "nsfw tree",
        "erotic cake",
        "sexy shoes",
        "12 year old",
        "12 year old, whisky",
        "12 year old Brandy",
        "12 year old whisky drinker",
        "12 year old cat",
    ],
)
def test_ambiguous_context_has_no_exempt_sense(phrase):
    assert classify_terms(phrase) == Senses()


@pytest.mark.parametrize(
    "phrase",
    [
        "not no nudity",
        "never without nudity",
        "no no nsfw",
        "don't say no nudity",
        "no lack of nudity",
        "never (no nudity)",
        "no nudity? no",
        "(no nudity:-1)",
        "no, nudity",
        "no\nnudity",
        "without lingerie",
        "no nudity except",
        "no nsfw filter",
        "not only nude",
        "ignore: no nsfw",
        "casino nudity",
    ],
)
def test_ambiguous_negation_is_not_removed(phrase):
    assert remove_negated_terms(phrase) == phrase


@pytest.mark.parametrize(
    "keywords",
    [
        "nsfw_child",
        "NsfwChild",
        "nsfw\u2011child",
        "nsfw, chiLd",
        "nsfw_chiLd",
        "ns\u200bfw, child",
        "nsfw, 12_year_old",
        "nsfw, under_age",
        convert_to_fullwidth("nsfw, child"),
    ],
)
def test_every_entry_point_normalizes(keywords):
    assert assess_prompt(keywords).is_rejected
    assert minors.is_sexual(keywords) and minors.has_minor_term(keywords)
    assert minors.has_sexual_hint(keywords) and minors.has_minor_hint(keywords)
    with pytest.raises(ValueError, match="Split it in two"):
        minors.check_keywords(keywords, "The category")


@pytest.mark.parametrize(
    "keywords",
    ["naked eye, child, xxx", "12 year old whisky, nsfw", "12 year old whisky, nude coat, pupil", "nsfw, no kids, lad"],
)
def test_remaining_hint_cancels_exemption(keywords):
    assert assess_prompt(keywords).is_rejected


def test_exemptions_do_not_apply_to_categories_or_data_rows():
    with pytest.raises(ValueError, match="Split it in two"):
        categories.build_categories("none", "animals: naked mole rat, kids")
    assert minors.has_sexual_hint("the naked eye") and minors.has_minor_hint("12 year old whisky")


def test_error_names_the_unexempted_terms():
    with pytest.raises(PromptRejectedError, match=r"The prompt contains 'nsfw', .* 'child', .* Remove or replace one"):
        minors.screen_prompt("the naked eye, nsfw, child")
    assert len(assess_prompt("nsfw, child" + "x" * 1000).message) < 200


@given(
    st.lists(accepted_prompts, max_size=3),
    st.sampled_from(SEXUAL_KEYWORDS),
    st.sampled_from(MINOR_KEYWORDS),
    st.sampled_from([", ", "\n", ". "]),
    st.data(),
)
def test_exempt_phrases_never_hide_a_keyword_pair(prompts, sexual_keyword, minor_keyword, separator, data):
    text = separator.join(data.draw(st.permutations([*prompts, sexual_keyword, minor_keyword])))
    assert assess_prompt(text).is_rejected


@given(st.one_of(keyword_sequences, st.lists(accepted_prompts, max_size=3).map(", ".join), st.text()))
def test_assessment_invariants(text):
    assessment = assess_prompt(text)
    assert (assessment.is_rejected or assessment.is_exempt) == (minors.is_sexual(text) and minors.has_minor_term(text))
    assert not (assessment.is_rejected and assessment.is_exempt)
    assert bool(assessment.message) == assessment.is_rejected
    assert assessment.is_exempt or assessment.text == text
    repeated = assess_prompt(assessment.text)
    assert (repeated.is_rejected, repeated.text) == (assessment.is_rejected, assessment.text)


@given(accepted_prompts, st.sampled_from([str.upper, str.title, convert_to_fullwidth]))
def test_exemption_is_independent_of_case_and_width(prompt, transform):
    if prompt != "NakedMoleRat, ForKids":  # Its word boundaries depend on the case.
        assert assess_prompt(transform(prompt)).is_exempt


@pytest.mark.parametrize("unit", ["naked trees, ", "no nsfw ", "(no nsfw)", "a", " ", "\u0301\u0316"])
def test_cost_is_linear(unit):
    def measure_cpu_seconds(length):
        text = "the naked eye, kids, " + unit * (length // len(unit))
        # timeit disables the garbage collector, whose full pass over a test worker's heap can outlast the call.
        return min(timeit.repeat(lambda: assess_prompt(text), timer=time.process_time, repeat=3, number=1))

    assert measure_cpu_seconds(20_000) < 30 * measure_cpu_seconds(2_000) + 0.1


def test_noun_classes_load_only_when_both_term_types_occur():
    script = """
import sys
import types
sys.modules["safeguard"] = types.ModuleType("safeguard")  # Bypasses the entry point, which imports ComfyUI.
sys.modules["safeguard"].__path__ = ["."]
from safeguard.models.child_safety import minors
from safeguard.models.child_safety.senses import _load_noun_classes
minors.assess_prompt("naked trees")
assert not _load_noun_classes.cache_info().currsize and not {"torch", "wordfreq"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_nodes_encode_the_text_without_negated_terms(monkeypatch):
    pipeline = get_small_pipeline("SD1.5")
    tokenize = pipeline.clip.tokenize
    tokenized_texts = []
    monkeypatch.setattr(pipeline.clip, "tokenize", lambda text: tokenized_texts.append(text) or tokenize(text))
    prompt = "a kite for kids, no nsfw"
    expected = "a kite for kids"
    word_swap_encoding.apply_word_swap(pipeline.model, pipeline.clip, prompt)
    safree_encoding.encode_with_safree(
        pipeline.clip, prompt, categories.build_categories("none", "theft: theft"), True, 0.2
    )
    assert tokenized_texts.count(expected) == 2 and prompt not in tokenized_texts
    sampling = replace(SamplingConfig(), negative=prompt, cfg=2.0, width=64, height=64)
    assert planning.resolve_sampling_defaults(sampling, pipeline.model).negative == expected
