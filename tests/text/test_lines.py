"""The steps of a line, with models so simple that the right result is plain."""

import collections
import re
import string

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from gshard_moe.config import DecodeConfig
from gshard_moe.errors import UserError
from gshard_moe.text.lines import LineSteps, Setting
from gshard_moe.text.spelling import Spelling
from gshard_moe.text.steps import Translation

_PAIRS = """the:die door:Tür is:ist closed:geschlossen red:rote open:öffne and:und days:Tage
see:siehe press:drücke Tom:Tom Anna:Anna big:große straße:Straße it's:es"""
WORDS = dict(pair.split(":") for pair in _PAIRS.split())
KNOWN = set(string.ascii_letters + string.digits + " .,!?:'\"&-/%@ß你好。")


def encode(text):
    """A word that it knows is one piece."""
    words = re.findall(r"\w+|\S", text)
    return [1 for word in words for _ in ([word] if word in WORDS else word)]


def word_by_word(text):
    """Drops the characters that it lacks, as a real model does."""
    text = "".join(c for c in text if c in KNOWN)
    return re.sub(r"[\w']+", lambda m: WORDS.get(m[0]) or WORDS.get(m[0].lower(), m[0]), text)


def backwards(text):
    return " ".join(reversed(word_by_word(text.rstrip(".")).split())) + "."


def never_copying(text):
    return " ".join(WORDS[w] for w in re.findall(r"\w+", text.lower()) if w in WORDS) or "nichts"


def stuttering(text):
    return word_by_word(f"{text} {text}")


def translations(line, model, prefix="", known=KNOWN, room=200, asked=None, **options):
    """`model` returns a text, or a list of texts with their scores."""
    spelling = Spelling(encode, known.__contains__)
    setting = Setting(DecodeConfig(**options), spelling, room, ["en"], "de")
    steps, answers = LineSteps(1, line, prefix, setting)(), None
    try:
        while True:
            queries = steps.send(answers)
            if asked is not None:
                asked += [query.text for query in queries]
            found = [model(query.text) for query in queries]
            found = [[(own, 0)] if isinstance(own, str) else own for own in found]
            answers = [
                [Translation(f"{query.prefix} {text}".strip(), score) for text, score in own]
                for query, own in zip(queries, found, strict=True)
            ]
    except StopIteration as stopped:
        return stopped.value


def translate(line, model=word_by_word, **options):
    return translations(line, model, **options)[0].text


SPANS = [
    *("%s", "%1$s", "%@", "%(name)s", "%.2f", "%1", "%USER%", "{name}", "{ $n }", "{0}", "{{a}}"),
    '<i class="door"></i>',
    *("${path}", "$HOME", "{n, plural, one {# door} other {# doors}}", "<name>", '<x id="1"/>'),
    *("https://example.org/~the/door_(red).html?a=1&b=2", "door.org/open", "www.door.is"),
    *("the.door+x@example.org", "@door", "<code>open door</code>", "&unknown;", "\ue000"),
    *(
        "🚪",
        "👩🏽\u200d💻",
        "❤\ufe0f",
        "1\ufe0f\u20e3",
        "🇩🇪",
        "Şahin",
        "µg",
        "2~3",
        "^C",
        "<",
        "龘",
    ),
]


@pytest.mark.parametrize("span", SPANS)
def test_a_span_stays_as_it_is(span):
    assert translate(f"Open {span} and see {span}.") == f"öffne {span} und siehe {span}."
    assert translate(f"Open {span} and see.", backwards) == f"siehe und {span} öffne."
    assert translate(f"Open {span} and see", never_copying) == f"öffne {span} und siehe"
    assert translate(span, never_copying) == span


@pytest.mark.parametrize(
    "text", ["50%sure", "5% of 10%", "e.g. the", "3.50", "$5", "a & b", "i.e."]
)
def test_ordinary_text_is_no_span(text):
    asked = []
    translate(f"See {text} and go", known=KNOWN | {"$"}, asked=asked)
    assert asked == [f"See {text} and go"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Open the <b>red door</b>.", "<b>Tür rote</b> die öffne."),
        ('<a href="a.b">Open <i>the</i></a> door.', 'Tür <a href="a.b"><i>die</i> öffne</a>.'),
        ("<p>Open the door.</p><p>See Tom.</p>", "<p>Tür die öffne.</p><p>Tom siehe.</p>"),
        ("<b>Open it. See Tom.</b> 🎉", "<b>it öffne. Tom siehe.</b> 🎉"),
        ("Open doors.<br>See <b>{n}</b> days.", "doors öffne.<br>Tage <b>{n}</b> siehe."),
        ("See <i>Tom &amp; Anna</i>.", "<i>Anna &amp; Tom</i> siehe."),
        ("See Tom. https://example.org/a", "Tom siehe. https://example.org/a"),
    ],
)
def test_tags_follow_their_words(line, expected):
    assert translate(line, backwards) == expected


def test_a_model_that_has_learnt_tags_places_them_itself():
    known, line = KNOWN | set("<>"), "Open the <b>door</b>."
    answers = {line: "<b>Pforte</b> auf.", "Open the door.": "Tür auf.", "door": "Tür"}
    assert translate(line, answers.get, known=known) == "<b>Pforte</b> auf."
    answers[line] = "</b>Pforte<b> auf."
    assert translate(line, answers.get, known=known) == "<b>Tür</b> auf."


def test_arguments_that_are_filled_in_order_keep_it():
    assert re.findall("%.", translate("See %s and %d days.", backwards)) == ["%s", "%d"]
    assert translate("See %1$s and %2$d.", backwards) == "%2$d und %1$s siehe."


def test_a_span_that_touches_a_word_still_does():
    assert translate("Open door{n} and {m}days") == "öffne Tür{n} und {m}Tage"


def test_what_the_model_lacks_is_written_plainly_if_it_can_be():
    assert translate("It’s “the” ﬁ door…") == 'es "die" fi Tür...'


def test_capitals_are_read_in_the_usual_case():
    asked = []
    line = "TOM AND ANNA OPEN THE STRASSE {name} ŞAHIN. <b>THE DOOR</b>"
    assert (
        translate(line, asked=asked)
        == "TOM UND ANNA ÖFFNE DIE STRASSE {name} ŞAHIN. <b>DIE TÜR</b>"
    )
    assert asked[:2] == ["Tom and Anna open the straße {name} şahin.", "The door"]
    assert translate("你好OPEN", str.lower) == "你好open"


@pytest.mark.parametrize(
    ("line", "read", "written"),
    [
        ("OPEN THE DOOR 5 km/h", "Open the door 5 km/h", "ÖFFNE DIE TÜR 5 km/h"),
        ("PRESS 3 mW AND 2 MW", "Press 3 mW and 2 mw", "DRÜCKE 3 mW UND 2 MW"),
        ("OPEN THE iPHONE", "Open the iphone", "ÖFFNE DIE iPHONE"),
        ("TOM vs ANNA AND TOM", "Tom vs Anna and Tom", "TOM vs ANNA UND TOM"),
        ("See HTML, CSS, JSON, XML", "See HTML, CSS, JSON, XML", "siehe HTML, CSS, JSON, XML"),
        ("NATO is big", "NATO is big", "NATO ist große"),
    ],
)
def test_a_unit_or_a_name_does_not_hide_capitals(line, read, written):
    asked = []
    assert translate(line, asked=asked) == written and asked == [read]


def test_sentences_are_spaced_as_the_translation_needs():
    assert translate("你好。你好。", lambda _: "Hi.") == "Hi. Hi."
    assert translate("Go home. See Tom.", lambda _: "“你好。”") == "“你好。”“你好。”"


def test_the_best_translations_of_several_sentences_are_combined():
    found = translations("Go home. See Tom.", lambda text: [(text[0], -1), ("z", -len(text))])
    assert [(one.text, one.score) for one in found] == [("G S", -1), ("G z", -4.5)]


@pytest.mark.parametrize("line", ["12\xa0345", "...", "<b>3</b> %s", "😀 :-)"])
def test_a_line_without_words_is_copied(line):
    assert translate(line, never_copying) == line


def test_a_prefix_keeps_the_spans():
    found = translate("Open {a} and see {b}", never_copying, prefix="{b} ist")
    assert found.startswith("{b} ist") and (found.count("{a}"), found.count("{b}")) == (1, 1)


def test_verbatim_text_reaches_the_model():
    asked, line = [], "OPEN\xa0<b>{a}</b>\u200e"
    translate(line, verbatim=True, asked=asked)
    assert asked == [line]


def test_too_many_spans_are_refused():
    with pytest.raises(UserError, match="over 16,384"):
        translate("a {b} " * 20_000)


_PIECES = st.sampled_from(
    [*WORDS, "DOOR", "Go.", "!", ",", "<br>", "{a}", "%s", "%d", "🚪", "Ş", "~"]
)
_TEXTS = st.recursive(
    _PIECES,
    lambda inner: st.builds(
        lambda tag, gap, parts: tag.format(gap.join(parts)),
        st.sampled_from(["{}", "<b>{}</b>", "<i>{}</i>"]),
        st.sampled_from([" ", " ", ""]),
        st.lists(inner, max_size=5),
    ),
    max_leaves=20,
)


@settings(max_examples=300)
@given(
    _TEXTS,
    st.sampled_from([word_by_word, backwards, never_copying, stuttering]),
    st.sampled_from([6, 200]),
    st.sampled_from(["", "<>"]),
)
def test_any_model_keeps_every_span_and_the_nesting(line, model, room, also_known):
    known = KNOWN | set(also_known)
    note(repr(line))
    output = translate(line, lambda text: model(text) or "nichts", room=room, known=known)
    spans = re.compile(r"</?\w+>|\{a\}|🚪|Ş|~")
    assert collections.Counter(spans.findall(output)) == collections.Counter(spans.findall(line))
    assert re.findall("%[sd]", output) == re.findall("%[sd]", line)
    unclosed = []
    for slash, name in re.findall("<(/?)([bi])>", output):
        assert unclosed.pop() == name if slash else not unclosed.append(name)
