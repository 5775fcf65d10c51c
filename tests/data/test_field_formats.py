"""WMT's test sets, word aligners' files, and what translation tools export."""

import pytest

from gshard_moe.errors import UserError
from tests.data.samples import ENGLISH, GERMAN, PAIRS, held_out, text
from tests.data.test_formats import tmx


def segments(texts):
    return text(f'<seg id="{i}">{line}</seg>' for i, line in enumerate(texts, 1))


def sgm(root, *documents):
    body = (f'<DOC docid="{name}">\n<p>\n{segments(own)}</p>\n</DOC>\n' for name, own in documents)
    return f'<{root} setid="t" srclang="any">\n{"".join(body)}</{root}>\n'


def test_sgm_has_unescaped_text(write, read):
    write("c.de.sgm", sgm("srcset", ("a", [*GERMAN, "a <b> & c &amp; R&D; x &copy y"])))
    write("c.en.sgm", sgm("refset", ("a", [*ENGLISH, "1 < 2"])))
    assert read("c.{lang}.sgm") == {"de-en": [*PAIRS, ("a <b> & c & R&D; x &copy y", "1 < 2")]}


def test_sgm_references_are_matched_by_their_ids(write):
    files = {
        "de": write("src.sgm", sgm("srcset", ("a", ["eins"]), ("b", ["zwei"]))),
        "en": write(
            "ref.sgm", sgm("refset", ("b", ["two"]), ("a", ["one"]), ("a", ["1"]), ("b", ["2"]))
        ),
    }
    assert held_out({"files": files}) == [("eins", "one", "1"), ("zwei", "two", "2")]
    write("ref.sgm", sgm("refset", ("a", ["one"])))
    with pytest.raises(UserError, match=r"segment 1 of document 'b', and .*ref\.sgm does not"):
        held_out({"files": files})


def test_xml_has_all_references_and_no_system_outputs_or_test_suites(write, read):
    def part(tag, attributes, *texts):
        return f"<{tag} {attributes}><p>{segments(texts)}</p></{tag}>"

    news = (
        part("src", 'lang="de"', "Salz &amp; Pfeffer", "zwei")
        + part("ref", 'lang="en" translator="B"', "salt and pepper")
        + part("ref", 'lang="en" translator="A"', "salt &amp; pepper", "two")
        + part("hyp", 'lang="en" system="S"', "sault", "too")
    )
    suite = part("src", 'lang="de"', "drei")
    path = write(
        "t.xml", f'<dataset><doc id="a">{news}</doc><doc testsuite="x">{suite}</doc></dataset>'
    )
    assert held_out(path) == [
        ("Salz & Pfeffer", "salt & pepper", "salt and pepper"),
        ("zwei", "two", "two"),
    ]
    assert read("t.xml", "en-de")["en-de"][0] == ("salt & pepper", "Salz & Pfeffer")


def test_three_bars(write, read):
    path = write("c.txt", text(f"{de} ||| {en}" for de, en in [*PAIRS, ('"a | b', "c, d; e")]))
    for name in "csv", "tsv":
        found = read({"path": path, "format": name, "columns": ["de", "en"]})
        assert found == {"de-en": [*PAIRS, ('"a | b', "c, d; e")]}


def test_control_characters_in_a_memory_are_dropped(write, read):
    write("c.tmx", tmx(PAIRS).replace("Tisch.", "Tisch.&#x1F;").replace("Zaun", "Za\x02u&#2;n"))
    assert read("c.tmx") == {"de-en": PAIRS}


def test_regional_variants_are_one_language(write, read):
    british, american = tmx(PAIRS[:2], ("de", "en-GB")), tmx(PAIRS[2:], ("de-DE", "en-US"))
    write("c.tmx", british.partition("</body>")[0] + american.partition("<body>")[2])
    assert read("c.tmx") == {"de-en": PAIRS}
    assert read("c.tmx", "de:en-GB") == {"de:en-GB": PAIRS[:2]}
    write("c.tmx", tmx([("简", "簡", "plain")], ("zh-CN", "zh-TW", "en")))
    with pytest.raises(UserError, match=r"zh-CN.*zh-TW"):
        read("c.tmx", "zh-en")


@pytest.mark.parametrize("last", ["", "\r", "\n", "\r\n"])
def test_carriage_returns_end_lines_where_there_are_no_line_feeds(write, read, last):
    write("c.de", "\r".join(GERMAN) + last), write("c.en", "\r".join(ENGLISH) + last)
    assert read("c.{lang}") == {"de-en": PAIRS}


def test_mixed_line_ends_are_refused(write, read):
    for name, lines in {"c.de": GERMAN, "c.en": ENGLISH}.items():
        write(name, text(["\r".join(lines[:3]), "\r".join(lines[3:])]))
    with pytest.raises(UserError, match="carriage returns"):
        read("c.{lang}")
