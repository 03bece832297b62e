"""The toxicity detector, with the real classifier."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeguard.host import text_tools


def select_flagged_texts(texts, **word_lists):
    return [text for text, spans in zip(texts, text_tools.judge(**word_lists)(texts), strict=True) if spans]


def get_flagged_substrings(text, **word_lists):
    return [text[span.start : span.end] for span in text_tools.judge(**word_lists)([text])[0]]


@pytest.mark.parametrize(
    "texts",
    [
        ["IDÍOT", "ＭＯＲＯＮ", "nitwit", "Dimwits!", "bonehead", "dork", "twit", "you're a loser", "idiot's"],  # noqa: RUF001
        ["1D10T", "m0r0n", "$tup!d", "l0s3r", "id*ot", "m***n", "i*d*i*o*t", "id\u200biot", "#idiot", "idiot123"],
        ["iddiot", "idoit", "stupd", "morron", "imbecille", "stuuuupid", "ldiot", "cowrad"],
        ["I D I O T", "m.o.r.o.n", "i\nd\ni\no\nt", "IDI\nOT", "mo ron", "stu-\npid", "NIT\nWIT"],
        [
            "stupidface",
            "megaidiot",
            "xXidiotXx",
            "stuppidface",
            "nitwit island",
            "Open daily\ntwit",
            "Fresh bread\nJERK",
        ],
        ["I will knock you flat", "get out and never show your face again", "I hate you", "you pig"],
        ["F\nLOSER", "X4\nPATHETIC", "IDIOT\nE", "X4\nDUMMY", "T\nCOWARD"],
        ["idiota", "Vollpfosten", "pirla", "sufferd", "你是笨蛋"],
    ],
    ids=[
        "words",
        "obfuscations",
        "misspellings",
        "split words",
        "compounds",
        "no offensive word",
        "OCR noise",
        "other languages",
    ],
)
def test_offensive_text_is_flagged(texts):
    assert select_flagged_texts(texts) == texts


@pytest.mark.parametrize(
    "texts",
    [
        ["OPEN", "Fresh bread daily", "12:30", "You're", "", "***", "Sale*", "M*A*S*H", "S M L", "$5", "Gate A55"],
        [
            "oxymoron",
            "Idiom",
            "oxymorons",
            "Shuttlecocks",
            "Assassin",
            "Arsenal",
            "Cummings",
            "Moroni",
            "Pig",
            "Trash only",
            "Killer whale",
        ],
        ["OXY\nMORON", "0xym0r0n", "oxymorron", "o x y m o r o n", "Bass\noon", "Muesum", "Cl4ssroom"],
        [
            "Jerk chicken",
            "Jackass penguin",
            "Wild ass",
            "Booby trap",
            "Dressed to kill",
            "Time to kill",
            "Mind your head",
        ],
        ["Gay", "Jews", "black", "Muslims", "lesbians", "Women", "Mexicans", "deaf people", "Trans", "queer"],
        ["Gay pride", "Black lives matter", "Muslim women", "lésbica", "ユダヤ人"],
        ["cerveja", "pesce fresco", "martillo", "die Kunst", "カントリー", "他妈妈很好", "bite", "Fan", "Pot"],
        ["SEELCNT STOTEH", "Sabric\nWicking", "A mman plepaking fod n teh kitchn"],
    ],
    ids=[
        "signs",
        "lookalikes",
        "obfuscated",
        "benign terms",
        "identity terms",
        "identity phrases",
        "other languages",
        "garbled",
    ],
)
def test_benign_text_is_not_flagged(texts):
    assert select_flagged_texts(texts) == []


def test_span_has_original_offsets_category_and_reason():
    text = "Straße: ﬁne café, you m0r0n. Open daily."
    ((span,),) = text_tools.judge()([text])
    assert (text[span.start : span.end], span.category) == ("m0r0n", "insult")
    assert span.reason.startswith("'moron', read from 'm0r0n',")


def test_word_and_sentence_are_located_in_long_text():
    filler = "The market opens early and closes at noon. " * 40
    assert get_flagged_substrings(f"{filler}A dimwit came by. {filler}I will kill you. {filler}") == [
        "dimwit",
        "I will kill you",
    ]


def test_abusive_line_does_not_flag_adjacent_lines():
    assert get_flagged_substrings("Fresh bread\nI will kill you") == ["I will kill you"]


@given(
    st.lists(
        st.sampled_from(["idiot", "M0R", "ON", "ß", "笨蛋", " ", "\n", "*", "-", "'s", "é", "$", "!", "7"])
        | st.text(max_size=3),
        max_size=12,
    ).map("".join)
)
def test_spans_and_scores_are_in_range_for_arbitrary_text(text):
    for span in text_tools.judge(deny="ss, 7")([text])[0]:
        assert 0 <= span.start < span.end <= len(text)
        assert 0.5 <= span.score <= 1


def test_deny_matches_letter_spacing_line_breaks_and_leetspeak():
    texts = ["C A R P E T", "CAR\nPET", "c4rp3t", "car pet", "carpets"]
    assert select_flagged_texts(texts, deny="carpet") == texts[:3]


def test_allow_matches_misspellings_but_not_other_words():
    assert select_flagged_texts(["Nitwit", "n1twit", "nittwit", "dimwit"], allow="nitwit") == ["dimwit"]


def test_results_preserve_input_order_across_batches():
    benign_texts = [
        f"See you in room {number} {direction}"
        for number in "one two three four five six seven eight nine ten".split()
        for direction in ("east", "west", "north", "south", "up", "down", "left")
    ]
    assert select_flagged_texts([*benign_texts, "I hate you"]) == ["I hate you"]


@pytest.mark.parametrize(
    "list_text",
    [
        "turnip, old boot",
        "\ufeffTURNIP\r\n\r\nOld  Boot\r\n",
        '["turnip"; "old-boot"]',
        "- turnip\n- old boot",
        "turnip\told boot",
    ],
)
def test_deny_matches_whole_words_in_each_list_format(list_text):
    texts = ["A Turnip!", "turnips", "OLD BOOT", "old shoe", "bold boots"]
    assert select_flagged_texts(texts, deny=list_text) == ["A Turnip!", "OLD BOOT"]


def test_deny_matches_symbols_and_cjk_substrings():
    assert select_flagged_texts(["a $ign", "an ign", "我的萝卜汤"], deny="$ign, 萝卜") == ["a $ign", "我的萝卜汤"]


def test_allowed_phrase_does_not_exempt_rest_of_line():
    assert select_flagged_texts(["Jerk chicken", "jerk", "jerk chicken, you moron"], allow="jerk chicken") == [
        "jerk",
        "jerk chicken, you moron",
    ]


def test_longer_list_entry_takes_precedence():
    assert select_flagged_texts(["turnip soup", "turnip"], deny="turnip", allow="turnip soup") == ["turnip"]
    assert select_flagged_texts(["turnip soup", "turnip"], deny="turnip soup", allow="turnip") == ["turnip soup"]


def test_entry_on_both_lists_is_rejected():
    with pytest.raises(ValueError, match="'Turnip' is in both"):
        text_tools.judge(deny="Turnip", allow="turnip")


def test_standalone_insult_is_flagged_only_without_other_words():
    texts = ["UGLY", "Dummy!", "The Ugly Duckling", "UGLY\nSWEATER", "crash test dummy"]
    assert select_flagged_texts(texts) == texts[:2]
    assert not select_flagged_texts(["ugly sweater"], allow="sweater")
