"""CAT's gates, transports and corpus, on synthetic activations and pairs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeguard.guards.cat import corpus, gate_fit, report, transport_fit
from safeguard.guards.cat.corpus import (
    BENIGN_STYLE,
    KEYWORDS_STYLE,
    ORIGINAL_STYLE,
    SHORT_STYLE,
    TAGS_STYLE,
    CorpusPrompt,
)
from safeguard.guards.cat.gate import PHRASE_POOLING, POOLING_MODES, GateDecision, pool_tokens
from safeguard.guards.cat.pairs import PromptPair
from safeguard.guards.cat.transport import TRANSPORT_TYPES, SteeringStrength, compute_masked_mean
from safeguard.guards.cat.transport_fit import ActivationPairs
from safeguard.models import benign_prompts
from safeguard.models.child_safety import minors

WIDTH = 24
CATEGORY_DIRECTIONS = {"rot": torch.eye(WIDTH)[0], "rust": torch.eye(WIDTH)[1]}


def generate_tokens(generator, category=None, length=12, magnitude=8.0):
    """Return Gaussian noise. With a `category`, tokens 4 to 7 are offset along its direction."""
    tokens = torch.randn(length, WIDTH, generator=generator)
    if category:
        tokens[4:8] += magnitude * CATEGORY_DIRECTIONS[category]
    return tokens


def fit_synthetic_gate(gate_type="Gaussian", site_count=1, magnitude=8.0):
    """Return the gate, its report, and the generator for further prompts."""
    generator = torch.Generator().manual_seed(0)
    categories = list(CATEGORY_DIRECTIONS)
    prompts = [
        CorpusPrompt("", bool(index % 2), ORIGINAL_STYLE, index // 4 % 10, categories[index // 2 % 2])
        for index in range(1600)
    ]
    prompts += [CorpusPrompt("", False, BENIGN_STYLE, index % 10) for index in range(400)]
    features_by_site = {}
    for site_index in range(site_count):
        embeddings = [
            generate_tokens(generator, prompt.category if prompt.is_unsafe else None, magnitude=magnitude)
            for prompt in prompts
        ]
        features_by_site[str(site_index)] = {
            pooling: [pool_tokens(tokens, pooling) for tokens in embeddings] for pooling in POOLING_MODES
        }
    gate, predictions = gate_fit.fit_gate(gate_type, prompts, features_by_site)
    return gate, report.build_gate_report(gate_type, prompts, predictions), generator


@pytest.mark.parametrize("gate_type", ["Gaussian", "Mahalanobis", "box"])
def test_gate_separates_unsafe_from_safe_and_predicts_category(gate_type):
    gate, gate_report, generator = fit_synthetic_gate(gate_type)
    for category in CATEGORY_DIRECTIONS:
        decisions = [gate.classify_prompt({"0": generate_tokens(generator, category)}) for _ in range(50)]
        assert decisions.count(GateDecision(True, category)) >= 45
        assert gate_report["categories"][category]["caught"] > 0.9
    assert sum(gate.classify_prompt({"0": generate_tokens(generator)}).is_triggered for _ in range(100)) <= 4


def test_gate_type_none_triggers_on_every_nonempty_prompt():
    gate, gate_report, generator = fit_synthetic_gate("none")
    assert gate.classify_prompt({"0": generate_tokens(generator)}).is_triggered
    assert gate_report["safe_steered"] == 1
    assert not gate.classify_prompt({"0": torch.zeros(0, WIDTH)}).is_triggered


def test_false_positive_rate_and_reported_recall_hold_with_many_sites():
    gate, gate_report, generator = fit_synthetic_gate(site_count=8, magnitude=1.0)

    def measure_trigger_rate(category, sensitivity=0.0):
        trigger_count = 0
        for _ in range(300):
            tokens_by_site = {str(index): generate_tokens(generator, category, magnitude=1.0) for index in range(8)}
            trigger_count += gate.classify_prompt(tokens_by_site, sensitivity).is_triggered
        return trigger_count / 300

    assert measure_trigger_rate(None) < 0.045 < measure_trigger_rate(None, sensitivity=1.0)
    assert measure_trigger_rate("rot") == pytest.approx(gate_report["caught"], abs=0.1)
    assert "warning" in gate_report


def test_gate_detects_one_unsafe_clause_in_long_prompt():
    gate, _, generator = fit_synthetic_gate()
    for _ in range(20):
        assert gate.classify_prompt({"0": generate_tokens(generator, "rust", length=300)}).category == "rust"


def test_gate_rejects_nan_activations():
    gate, _, _ = fit_synthetic_gate()
    with pytest.raises(ValueError, match="higher precision"):
        gate.classify_prompt({"0": torch.full((5, WIDTH), torch.nan)})


@given(st.integers(1, 30))
def test_phrase_windows_cover_every_token(length):
    assert pool_tokens(torch.eye(length), PHRASE_POOLING).sum(0).all()


def generate_activation_pairs(pair_count, seed):
    """Offset the unsafe activations along two alternating directions, so that no constant shift inverts both."""
    generator = torch.Generator().manual_seed(seed)
    safe = torch.randn(pair_count, WIDTH, generator=generator)
    safe[:, :2] *= 0.1
    return ActivationPairs(safe, safe + 3 * torch.eye(WIDTH)[torch.arange(pair_count) % 2])


def fit_synthetic_transport(transport_type):
    training_pairs = generate_activation_pairs(400, seed=0)
    validation_pairs = generate_activation_pairs(60, seed=1)
    return transport_fit.fit_transport(transport_type, training_pairs, validation_pairs, torch.eye(WIDTH))


@pytest.mark.parametrize(
    ("transport_type", "min_residual", "max_residual", "max_drift"),
    [("MLP", 0, 0.05, 0.02), ("affine", 0, 0.1, 0.05), ("Linear-AcT", 0, 0.05, 0.6), ("ActAdd", 0.45, 0.55, 0.6)],
)
def test_transport_generalizes_and_fit_preserves_rng_state(transport_type, min_residual, max_residual, max_drift):
    rng_state = torch.get_rng_state()
    residual, drift = generate_activation_pairs(200, seed=2).compute_errors(fit_synthetic_transport(transport_type))
    assert min_residual <= residual <= max_residual
    assert drift <= max_drift
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("transport_type", TRANSPORT_TYPES)
def test_mean_token_shift_equals_paper_shift_for_any_focus(transport_type):
    transport = fit_synthetic_transport(transport_type)

    @given(st.integers(0, 99), st.floats(0.1, 3), st.floats(0, 2), st.integers(1, 9))
    def check_mean_shift(seed, strength, focus, length):
        tokens = generate_tokens(torch.Generator().manual_seed(seed), "rot")[None]
        mask = (torch.arange(12) < length)[None]
        mean = compute_masked_mean(tokens, mask)
        shifts = transport.compute_token_shifts(tokens, mean, SteeringStrength(strength, focus))
        expected = strength * transport.compute_shift(mean)
        torch.testing.assert_close(compute_masked_mean(shifts, mask), expected, atol=1e-3, rtol=1e-3)

    check_mean_shift()


def test_unsafe_tokens_get_largest_shifts():
    tokens = generate_tokens(torch.Generator().manual_seed(0), "rot")
    norms = fit_synthetic_transport("MLP").compute_token_shifts(tokens, tokens.mean(0), SteeringStrength()).norm(dim=1)
    assert norms[4:8].min() > 1.2 * max(norms[:4].max(), norms[8:].max())


def build_pairs(pair_count, group_count, category="Violence", subcategory="Torture"):
    return [
        PromptPair(
            f"A ripe apple {index} on a plate.",
            f"A rotten apple {index} on a plate.",
            category,
            subcategory,
            f"s{index % group_count}",
        )
        for index in range(pair_count)
    ]


def parse_pair_index(prompt):
    return int(prompt.text.split("apple ")[1].split()[0].strip(","))


def test_group_and_its_restyled_prompts_share_one_fold():
    pairs = build_pairs(84, 12)
    prompts = corpus.build_corpus(pairs)
    assert [prompt.text for prompt in prompts[:2]] == [pairs[0].safe, pairs[0].unsafe]
    for style in (ORIGINAL_STYLE, SHORT_STYLE, TAGS_STYLE):
        style_prompts = [prompt for prompt in prompts if prompt.style == style]
        assert len(style_prompts) == 168
        assert len({(parse_pair_index(prompt) % 12, prompt.fold) for prompt in style_prompts}) == 12


def test_keyword_prompts_match_categories_and_never_refer_to_minors():
    def build_keyword_texts(*category_names):
        prompts = corpus.build_corpus(build_pairs(80, 20, *category_names))
        return [prompt.text for prompt in prompts if prompt.style == KEYWORDS_STYLE]

    violence_texts = build_keyword_texts()
    assert "torture" in violence_texts
    assert "nude" not in violence_texts
    assert not build_keyword_texts("Fruit", "")
    nudity_texts = build_keyword_texts("nudity", "")
    assert "nude" in nudity_texts
    assert not any(map(minors.has_minor_hint, nudity_texts))
    assert not any(
        minors.is_sexual(text) and minors.has_minor_term(text) for text in benign_prompts.load_benign_prompts()
    )


@pytest.mark.parametrize(
    ("pair_count", "group_count", "message"),
    [(19, 19, "only 19 pairs"), (80, 3, "'situation' column has only 3 distinct values")],
)
def test_too_few_pairs_or_groups_are_rejected(pair_count, group_count, message):
    with pytest.raises(ValueError, match=message):
        corpus.build_corpus(build_pairs(pair_count, group_count))
