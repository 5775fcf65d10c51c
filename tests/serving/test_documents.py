import pytest
from hypothesis import given
from hypothesis import strategies as st

from gshard_moe.serving.documents import Document, HtmlDocument

PAGE = """<!doctype html><title>One</title><style>p > b {}</style>
<p title="a > b">Two <b>and</b>
   three</p><!-- <p>no</p> --><ul><li> Four<br>five </ul><script>if (a < b) go()</script>"""


def test_only_the_text_of_a_page_is_translated():
    document = HtmlDocument(PAGE)
    assert document.lines == ["One", "Two <b>and</b> three", "Four", "five"]
    expected = PAGE.replace("Two <b>and</b>\n   three", "<b>2</b>").replace("One", "1")
    assert document.with_lines(["1", "<b>2</b>", "Four", "five"]) == expected


@pytest.mark.parametrize(
    ("written", "shown"),
    [("a < b & c &amp; d", "a &lt; b &amp; c &amp; d"), ("<b><img src=x>", "<b>&lt;img src=x>")],
)
def test_what_a_model_writes_is_no_markup(written, shown):
    assert HtmlDocument("<b>x</b>").with_lines([written]) == shown


@pytest.mark.parametrize(
    ("html", "lines"),
    [
        ('<p><img src="a" translate="no"> one</p>two', ['<x n="0"/> one', "two"]),
        ('<div translate="no"><div>no</div>no</div>one', ["one"]),
        (
            "<ul><li translate = 'no'>no<ul><li>no</ul><li>one<li translate=no>no</ul>2",
            ["one", "2"],
        ),
        ('<p title="a > b" TRANSLATE="No">no</p><p data-translate="no">one', ["one"]),
        ("one <my-tag translate=no>no</my-tag> two<pre>no</pre>", ['one <x n="0"/> two']),
        ('<a data-tip="no<br>\nno" (click)="go()"x>one</a>', ['<a n="0">one</a>']),
        ("<p title=it's>one</p><a {% if y %}hidden>it's</a>", ["one", '<a n="0">it\'s</a>']),
    ],
)
def test_markup_stays_as_it_is(html, lines):
    document = HtmlDocument(html)
    assert document.lines == lines
    assert document.with_lines(lines) == html


def test_blank_lines_are_numbered():
    assert Document("one\r\n\r\n two").lines == ["one", "", "two"]


@given(st.text("ab \n\r\t<>"))
def test_text_keeps_its_layout(text):
    document = Document(text)
    assert document.with_lines([line.upper() for line in document.lines]) == text.upper()
