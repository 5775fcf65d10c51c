"""PO and XLIFF files, and the inline codes of XLIFF and TMX."""

import pytest

from gshard_moe.config import DataConfig
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.data.files.lines import LONGEST_LINE
from gshard_moe.errors import UserError
from tests.data.samples import PAIRS, tar
from tests.data.test_formats import po, tmx, xliff1, xliff2

HEADER = 'msgid ""\nmsgstr ""\n"Language: {}\\n"\n"{}\\n"\n\n'
CATALOG = r"""#: main.c:3
msgctxt "menu"
msgid "Open the "
"\"%s\" file\n"
"  now"
msgstr "Die Datei „%s“ jetzt öffnen"

#, fuzzy, c-format
#| msgid "Save"
msgid "Save all"
msgstr "Speichern"

msgid "Quit"
msgstr ""

msgid "One page"
msgid_plural "%d pages"
msgstr[0] ""
msgstr[1] "%d Seiten"

#~ msgid "Gone"
#~ msgstr "Fort"
"""
BOLD = '<bpt i="1">&lt;b&gt;</bpt>this<ept i="1">&lt;/b&gt;</ept>'


def version_1(units, languages='source-language="en" target-language="de"'):
    return f'<xliff version="1.2"><file {languages}><body>\n{units}</body></file></xliff>'


def version_2(units):
    start = '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0"'
    return f'{start} srcLang="en" trgLang="de"><file id="f">\n{units}</file></xliff>'


def unit(source, attributes="", state="", target="Ja"):
    sides = f"<source>{source}</source><target {state}>{target}</target>"
    return f'<trans-unit id="a" {attributes}>{sides}</trans-unit>\n'


def sources(found):
    return [english for _, english in found["de-en"]]


def test_a_catalog_gives_its_finished_messages_with_their_lines(write):
    path = write("c.po", HEADER.format("de_DE", "X-Generator: none") + CATALOG)
    [bitext] = training_corpus(DataConfig(train=path, directions="en-de"))
    assert list(bitext.lines()) == [
        ('Open the "%s" file now', "Die Datei „%s“ jetzt öffnen"),
        ("%d pages", "%d Seiten"),
    ]
    assert [bitext.files[1].place(i)["line"] for i in (0, 1)] == [6, 21]


@pytest.mark.parametrize(
    ("rule", "forms", "expected"),
    [
        ("0", "any", [("any", "many")]),
        ("(n != 1)", "one other", [("one", "one"), ("other", "many")]),
        ("n%10==1 && n%100!=11 ? 0 : n%10<5 ? 1 : 2", "one few c", [("one", "one"), ("c", "many")]),
        ("n==0 ? 0 : n==1 ? 1 : n==2 ? 2 : 3", "zero one two d", [("one", "one"), ("d", "many")]),
    ],
)
def test_the_singular_and_the_plural_each_get_their_form(write, read, rule, forms, expected):
    texts = [f'msgstr[{i}] "{form}"\n' for i, form in enumerate(forms.split())]
    header = HEADER.format("de", f"Plural-Forms: nplurals={len(texts)}; plural={rule};")
    write("c.po", header + 'msgid "one"\nmsgid_plural "many"\n' + "".join(texts))
    assert read("c.po") == {"de-en": expected}


def test_a_catalog_names_its_encoding_and_languages(write, read):
    message = 'msgid "Ouvrir"\nmsgstr "Öffnen"\n'
    header = HEADER.format("de", "Content-Type: text/plain; charset=ISO-8859-1")
    path = write("c.po", (header + message).encode("latin-1"))
    assert read({"path": path, "columns": ["fr", "de"]}, "xx-de") == {
        "fr-de": [("Ouvrir", "Öffnen")]
    }
    write("c.po", HEADER.format("sr@latin", "X-Source-Language: fr") + message)
    assert read("c.po", "fr-xx") == {"fr:sr-Latn": [("Ouvrir", "Öffnen")]}


@pytest.mark.parametrize(("form", "suffix"), [(po, "po"), (xliff1, "xlf"), (xliff2, "xml")])
def test_a_file_for_each_language_in_an_archive(write, read, form, suffix):
    write("c.tar", tar({f"{name}/app.{suffix}": form(PAIRS, name) for name in ("de", "fr")}))
    assert read(f"c.tar/*/app.{suffix}", "xx-en") == {"de-en": PAIRS, "fr-en": PAIRS}


def test_only_finished_units_of_xliff_1_are_read(write, read):
    other = "<alt-trans><source>Old</source><target>Alt</target></alt-trans>"
    units = [
        unit("Plain"),
        unit("Done", 'approved="no"', 'state="translated"'),
        f'<group restype="x-gettext-plurals">{unit("A page")}{unit("Pages")}</group>',
        *(unit("No", "", f'state="{s}"') for s in ("new", "needs-review-translation")),
        unit("No", "", 'state-qualifier="fuzzy-match"'),
        unit("No", 'approved="no"'),
        unit("No", 'restype="x-gettext-domain-header"'),
        unit("No", target=" "),
        f'<group translate="no">{unit("No")}</group>',
        f'<trans-unit id="b"><source>No</source>{other}</trans-unit>',
    ]
    write("c.xliff", version_1("".join(units)))
    assert sources(read("c.xliff")) == ["Plain", "Done", "A page", "Pages"]


def test_only_finished_segments_of_xliff_2_are_read(write, read):
    def segment(source, state=""):
        return f"<segment {state}><source>{source}</source><target>Ja</target></segment>"

    segments = [segment("One"), segment("No", 'state="initial"'), segment("Two", 'state="final"')]
    segments += ["<segment><source>No</source></segment>"]
    units = f'<unit id="a">{"".join(segments)}</unit>'
    write("c.xliff", version_2(f'{units}<unit id="b" translate="no">{segment("No")}</unit>'))
    assert sources(read("c.xliff")) == ["One", "Two"]


@pytest.mark.parametrize(
    ("form", "codes", "markup"),
    [
        ("tmx", BOLD, "<b>this</b>"),
        ("tmx", '<ph>&lt;img alt="<sub>a dog</sub>"&gt;</ph>', '<img alt="a dog">'),
        ("tmx", '<bpt i="7" x="1"/>a<ept i="7"/><ph x="2"/>', '<g id="1">a</g><x id="2"/>'),
        (1, BOLD, "<b>this</b>"),
        (1, '<g id="1">a <x id="2"/></g><!-- why -->', '<g id="1">a <x id="2"/></g>'),
        (1, '<bx id="1"/>a<ex id="2" rid="1"/>', '<g id="1">a</g>'),
        (1, '<x id="N" equiv-text="{{ n }}"/> <ph id="1">%s</ph>', "{{ n }} %s"),
        (1, '<mrk mtype="term">a</mrk> <![CDATA[<i>b</i>]]>', "a <i>b</i>"),
        (2, '<pc id="1" dataRefStart="s" dataRefEnd="e">a</pc>', "<b>a</b>"),
        (2, '<sc id="1" dataRef="s"/>a<ec startRef="1" dataRef="e"/>', "<b>a</b>"),
        (2, '<pc id="1">a</pc> <ph id="2" disp="{{ n }}"/>', '<g id="1">a</g> {{ n }}'),
        (2, '<sm id="m"/>a<em startRef="m"/><ph id="1"/>', 'a<x id="1"/>'),
    ],
)
def test_inline_codes_become_the_markup_that_they_stand_for(write, read, form, codes, markup):
    text = f"See {codes}\n  here"
    data = '<originalData><data id="s">&lt;b></data><data id="e">&lt;/b></data></originalData>'
    segment = f"<segment><source>{text}</source><target>{text}</target></segment>"
    files = {
        "tmx": tmx([("X", "X")]).replace("X", text),
        1: version_1(unit(text, target=text)),
        2: version_2(f'<unit id="a">{data}{segment}</unit>'),
    }
    write("c.xml", files[form])
    assert read("c.xml") == {"de-en": [(f"See {markup} here",) * 2]}


@pytest.mark.parametrize(("form", "name"), [(po, "c.po"), (xliff1, "c.xlf"), (tmx, "c.tmx")])
def test_segments_that_all_start_with_a_tag_are_sentences(write, read, form, name):
    pairs = [(f"<li>{de}</li>", f"<li>{en}</li>") for de, en in PAIRS]
    write(name, form(pairs))
    assert read(name) == {"de-en": pairs}


def test_text_that_is_not_normalised_loses_the_codes_of_a_memory_as_in_stored_runs(write, read):
    path = write("c.tmx", tmx([("X", "d")]).replace("X", f"{BOLD}<ph/>"))
    assert read(path) == {"de-en": [("<b>this</b><x/>", "d")]}
    assert read(path, normalize=False) == {"de-en": [("this", "d")]}
    assert read({"path": path, "options": {"inline_codes": True}}, normalize=False) == read(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.po", 'msgid "a"\nmsgstr "b"\n\nmsgid "c\n', r"c\.po, line 4 is not valid PO"),
        ("c.po", b'msgid "a"\nmsgstr "\xe9"\n', r"c\.po, line 2: byte 0xe9"),
        ("c.po", 'msgid "a"\nmsgstr "b"\n', r"line 1: .* columns: \[en, de\]"),
        ("c.po", HEADER.format("de", "Content-Type: a; charset=nope"), "unknown encoding nope"),
        ("c.po", HEADER.format("de", "") + 'msgid "a"\nmsgstr ""\n', "holds no text"),
        ("c.po", "", "holds no text"),
        ("c.xlf", version_1(unit("a"), 'source-language="en"'), r"line 2: .* columns"),
        ("c.xlf", version_1(unit("a" * 5 * LONGEST_LINE)), "line 2 has over"),
        ("c.xlf", version_1(unit("<g>")), r"c\.xlf is not valid XML.*line 2"),
        ("c.xlf", version_1(unit("<g>" * 999 + "</g>" * 999)), "not valid XML.*line 2"),
        ("c.xlf", '<!DOCTYPE xliff [<!ENTITY e SYSTEM "own.txt">]><xliff>&e;</xliff>', "entity"),
        ("c.xlf", '<!DOCTYPE xliff SYSTEM "own.dtd"><xliff>&e;</xliff>', "entity 'e'"),
        ("c.xlf", tmx(PAIRS), "no <file> within <xliff>"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_faults_name_their_place(write, read, name, content, message):
    write(name, content)
    with pytest.raises(UserError, match=message):
        read(name)


@pytest.mark.parametrize(("form", "name"), [(po, "c.po"), (xliff1, "c.xlf")])
def test_a_unit_that_is_not_unicode_can_be_skipped(write, read, form, name):
    path = write(name, form([("BAD", "a"), *PAIRS]).encode().replace(b"BAD", b"\xff"))
    assert read({"path": path, "bad_rows": "skip"}) == {"de-en": PAIRS}


def test_real_files(corpora, read):
    app = read(str(corpora / "formats/focus-ios.de.xliff"), "en-xx")["en-de"]
    assert (len(app), app[1]) == (258, ("Erase", "Löschen"))
    tutorial = read(str(corpora / "formats/python-tutorial.es.po"), "en-xx")["en-es"]
    assert tutorial[1] == ("Introduction", "Introducción")
