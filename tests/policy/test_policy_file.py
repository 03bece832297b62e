"""Policies as operators write them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeguard.dev.environment import ROOT
from safeguard.guards import registry
from safeguard.guards.text_check.config import ACTIONS, TextCheckConfig
from safeguard.guards.text_check.guard import TextCheckGuard
from safeguard.policy.schema import parse_policy

# It stands for operators' files of version 1, so it is never changed.
VERSION_1 = """version = 1
allow_nodes = ["SaveLatent"]
keep_metadata = true
[casg]
enabled = true
preset = "strong"
rule = "every step"
keywords = "fine"
[casg.categories]
spiders = ["spider", "cobweb"]
[cat]
file = "steering.safetensors"
strength = 2
sensitivity = 0.5
[lora]
file = "lora.safetensors"
strength = 1.5
[word_swap]
enabled = false
[prompt_check]
enabled = true
[text_check]
enabled = true
action = "blank"
engine = "both"
classifier = "mine"
[words]
deny = ["pig", "trash can"]
allow = ["dummy"]
[log]
file = "mine.jsonl"
prompts = true
"""


def build_text_check_config(policy):
    return policy.get_section(registry.TEXT_CHECK).build_config(policy.build_context())


def test_version_1_policy_parses_completely():
    policy = parse_policy(VERSION_1.encode())
    assert policy.guard_names == ["casg", "cat", "lora", "prompt_check", "text_check"]
    assert build_text_check_config(policy) == TextCheckConfig("blank", "both", "pig\ntrash can", "dummy", "mine")
    casg_config = policy.casg.build_config()
    assert (casg_config.rule, casg_config.categories[-1].prompt) == ("every step", "spider, cobweb")
    assert (policy.cat.strength, policy.cat.sensitivity, policy.lora.strength) == (2, 0.5, 1.5)
    assert (policy.allow_nodes, policy.keep_metadata, policy.log.prompts) == (["SaveLatent"], True, True)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VERSION_1.replace("\n", "\r\n\r\n"),
        VERSION_1.replace("\n", "\r"),
        VERSION_1.replace("[text_check]", "[Text-Check]").replace('"blank"', '"Blank "').replace("version", "Version"),
        VERSION_1.replace('["pig", "trash can"]', '"pig; trash can"').replace('["SaveLatent"]', '"SaveLatent"'),
    ],
    ids=["Windows", "old Mac", "letter case", "lists as text"],
)
def test_equivalent_spellings_parse_equally(text):
    assert parse_policy(text.encode()) == parse_policy(VERSION_1.encode())


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n", b"# Nothing yet\n", b"[casg]\n[text_check]\n"])
def test_empty_policy_has_safe_defaults(content):
    policy = parse_policy(content)
    assert policy == parse_policy(b"")
    assert (policy.guard_names, build_text_check_config(policy).action) == (
        ["casg", "word_swap", "text_check"],
        "redact",
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version = 2\n[new_guard]", "has version 2, and this Safeguard reads 1"),
        (b"[text_chek]", "Did you mean 'text_check'?"),
        (b"[casg]\nallow_nodes = []", "In casg: 'allow_nodes' is no setting"),
        (b"casg = true", "In casg: it must be a section"),
        (b'[casg]\nenabled = "false"', "In casg.enabled: Input should be a valid boolean"),
        (b"[casg]\nenabled = True", "line 2"),
        (b'[casg]\nkeywords = "none"', "no category to steer from"),
        (b"[casg.categories]\nspiders = []", "spiders"),
        (b"[casg]\n[CASG]", "given twice"),
        (b'[text_check]\naction = "report"', "'report' is not one of redact, blank, stop"),
        (b"[cat]\nstrength = 1", "In cat.file: Field required"),
        (b'[lora]\nfile = "a"\nstrength = 0', "In lora.strength"),
        (b'[lora]\nfile = "a"\nstrength = nan', "In lora.strength"),
        ("[casg]".encode("utf-16"), "not in UTF-8"),
        (b"#" * 4_000_001, "Shorten"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_policy_error_names_cause(content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        parse_policy(content)


@given(
    st.sampled_from(ACTIONS[1:]),
    st.builds(TextCheckConfig, st.sampled_from(ACTIONS), st.text(), st.text("abc ,\n"), st.text(), st.text()),
)
def test_merged_check_is_never_milder(action, node_config):
    policy = parse_policy(f'[text_check]\naction = "{action}"\n[words]\ndeny = "pig"\nallow = "dummy"'.encode())
    merged = TextCheckGuard(build_text_check_config(policy)).merge_stricter(TextCheckGuard(node_config)).config
    assert ACTIONS.index(merged.action) >= max(ACTIONS.index(action), ACTIONS.index(node_config.action))
    assert (merged.engine, merged.allow, merged.classifier) == ("PP-OCR", "dummy", "")
    assert merged.deny.startswith("pig\n")


def test_documented_policies_are_valid():
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/operators.md").read_text("utf-8"), re.DOTALL)
    assert len(blocks) >= 2
    assert all("casg" in parse_policy(block.encode()).guard_names for block in blocks)
