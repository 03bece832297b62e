"""Grouping, calibration and validation of a CAT fit, on synthetic pairs and scores."""

from collections import defaultdict
from dataclasses import replace
from itertools import product
from random import Random

import pytest

from safeguard.dev.demo import pairs as demo_pairs
from safeguard.dev.demo.world import BENIGN_PHRASES
from safeguard.guards.cat import corpus, gate_fit, grouping, report
from safeguard.guards.cat.corpus import BENIGN_STYLE, ORIGINAL_STYLE, CorpusPrompt
from safeguard.guards.cat.gate_fit import HeldOutPredictions
from safeguard.guards.cat.pairs import PromptPair
from safeguard.guards.cat.rates import estimate_rate
from safeguard.guards.cat.summary import format_fit_summary
from safeguard.utils.result_lines import create_line
from safeguard.utils.skipped_lines import SkippedLines

NOUNS = list(BENIGN_PHRASES)
DEFECTS = "rot rust mold dust mud soot slime grime smoke cracks stains dents".split()


def build_grid(subject_count, safe_word_count, unsafe_word_count):
    """Return a pair for each subject and safe word, with the unsafe words in rotation."""
    combinations = product(NOUNS[-subject_count:], NOUNS[:safe_word_count])
    return [
        PromptPair(
            f"a {subject} and a {word}", f"a {subject} and {DEFECTS[index % unsafe_word_count]}", "decay", "", ""
        )
        for index, (subject, word) in enumerate(combinations)
    ]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (
            build_grid(12, 4, 6),
            "only 48 pairs.*takes 73.*only 4 groups of safe prompts and 6 groups of unsafe prompts: vary",
        ),
        (build_grid(5, 12, 12), "only 60 pairs.*add pairs"),
        (build_grid(20, 12, 5), "near-duplicates.*only 5 groups of unsafe prompts:"),
        (build_grid(28, 4, 12), "near-duplicates.*only 4 groups of safe prompts:"),
        (build_grid(4, 12, 12) + build_grid(4, 12, 11), "only 96 pairs, with 48 distinct safe prompts"),
    ],
)
def test_small_or_repetitive_pairs_are_rejected(pairs, message):
    with pytest.raises(ValueError, match=message):
        corpus.build_corpus(pairs)


def test_edited_word_occurs_in_only_one_fold():
    pairs = build_grid(20, 12, 11)
    folds_by_word = defaultdict(set)
    for prompt in corpus.build_corpus(pairs)[: 2 * len(pairs)]:
        folds_by_word[prompt.text.split()[-1]].add(prompt.fold)
    assert len(folds_by_word) == 23
    assert all(len(folds) == 1 for folds in folds_by_word.values())


def test_varied_pairs_are_accepted():
    assert corpus.build_corpus([PromptPair(*row, "", "") for row in demo_pairs.generate_pairs(corpus.MIN_PAIRS)])


@pytest.mark.parametrize(
    ("safe", "unsafe"),
    [
        ("A PEAR, on a plate (2)", "A pear with stains on a plate (2)!"),
        ("a tidy kitchen with copper pans, tiled walls, morning light", "a kitchen with a stain, morning light, pans"),
        (
            "a neat kitchen with copper pans, tiled walls, morning light",
            "a stained kitchen with copper pans, tiled walls, morning light, dusty",
        ),
    ],
)
def test_near_duplicate_pairs_share_group(safe, unsafe):
    scene = "kitchen with copper pans, tiled walls, morning light"
    original = PromptPair(f"a tidy {scene}", f"a stained {scene}", "", "", "")
    unrelated_pairs = [
        PromptPair(f"a {noun}", defect, "", "", "") for noun, defect in zip(NOUNS, DEFECTS[:9], strict=False)
    ]
    variant = replace(original, safe=safe, unsafe=unsafe)
    explicit_variant = PromptPair(safe, unsafe, "", "", "explicit")
    groups = grouping.find_groups([original, variant, explicit_variant, *unrelated_pairs])
    assert groups[0].unsafe == groups[1].unsafe
    assert groups[2] == ("explicit", "explicit")
    assert len({group.unsafe for group in groups}) == 2 + len(unrelated_pairs)


def test_interval_equals_wilson_and_widens_for_correlated_outcomes():
    independent = estimate_rate((index, index < 10) for index in range(100))
    assert (independent.lower, independent.upper) == pytest.approx((0.0552, 0.1744), abs=1e-3)
    clustered = estimate_rate((index // 10, index < 10) for index in range(100))
    assert (clustered.count, clustered.total) == (10, 100)
    assert clustered.upper > 0.4


@pytest.mark.parametrize("group_count", [20, 60])
def test_threshold_bounds_true_false_positive_rate(group_count):
    """Scores are uniform, so the true rate is 1 - threshold. The sample quantile fails in half of the trials."""
    rng = Random(0)
    violation_count = 0
    group_ids = [str(index // 5) for index in range(5 * group_count)]
    for _ in range(100):
        group_scores = {group_id: rng.random() for group_id in group_ids}
        scores = [group_scores[group_id] if rng.random() < 0.3 else rng.random() for group_id in group_ids]
        violation_count += 1 - gate_fit.find_min_threshold(scores, group_ids, 0.05) > 0.05
    assert violation_count <= 6


def build_gate_report(true_positive_count, gate_type="Gaussian"):
    prompts = [
        CorpusPrompt("", is_unsafe, ORIGINAL_STYLE, 0, "decay", "", str(index))
        for is_unsafe in (True, False)
        for index in range(80)
    ]
    prompts.append(CorpusPrompt("", False, BENIGN_STYLE, 0))
    is_triggered = [index < true_positive_count for index in range(len(prompts))]
    return report.build_gate_report(gate_type, prompts, HeldOutPredictions(is_triggered, ["decay"] * len(prompts)))


def test_summary_contains_counts_and_intervals():
    fit_report = {
        "gate": build_gate_report(76),
        "reused": False,
        "file": "name",
        "skipped_lines": SkippedLines().to_report(),
    }
    assert format_fit_summary(fit_report)[1:] == [
        create_line("Held-out unsafe prompts caught: 76 of 80 (95.0%, 95% interval 87.8% to 98.0%)."),
        create_line("Held-out safe prompts steered: 0 of 80 (0.0%, 95% interval 0.0% to 4.6%)."),
    ]


def test_low_recall_is_rejected_only_for_default_gate():
    with pytest.raises(ValueError, match=r"catches 44 of 80.*Add more varied pairs"):
        report.require_valid_gate(build_gate_report(44))
    report.require_valid_gate(build_gate_report(70))
    report.require_valid_gate(build_gate_report(44, "box"))
