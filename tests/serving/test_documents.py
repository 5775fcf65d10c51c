import pytest
from hypothesis import given
from hypothesis import strategies as st

from gshard_moe.serving.documents import Document

PAGE = """<!doctype html><title>One</title><style>p > b {}</style>
<p title="a > b">Two <b>and</b>
   three</p><!-- <p>no</p> --><ul><li> Four<br>five </ul><script>if (a < b) go()</script>"""


def test_only_the_text_of_a_page_is_translated():
    document = Document(PAGE, is_html=True)
    assert document.lines == ["One", "Two <b>and</b> three", "Four", "five"]
    expected = PAGE.replace("Two <b>and</b>\n   three", "<b>2</b>").replace("One", "1")
    assert document.with_lines(["1", "<b>2</b>", "Four", "five"]) == expected


@pytest.mark.parametrize(
    ("written", "shown"),
    [("a < b & c &amp; d", "a &lt; b &amp; c &amp; d"), ("<b><img src=x>", "<b>&lt;img src=x>")],
)
def test_what_a_model_writes_is_no_markup(written, shown):
    assert Document("<b>x</b>", is_html=True).with_lines([written]) == shown


@given(st.text("ab \n\r\t<>"))
def test_text_keeps_its_layout(text):
    document = Document(text, is_html=False)
    assert document.with_lines([line.upper() for line in document.lines]) == text.upper()
