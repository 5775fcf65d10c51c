import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gshard_moe.data.tokenizers.protocol import Ragged


@given(st.lists(st.lists(st.integers(0, 99), max_size=9), min_size=1, max_size=9))
def test_it_agrees_with_lists(sentences):
    ragged = Ragged.of(sentences)
    assert list(ragged) == sentences
    assert list(ragged.take(np.arange(len(sentences))[::-1])) == sentences[::-1]
    framed = [[100, 101, *own, 102] for own in sentences]
    assert list(ragged.framed([100, 101], 102)) == framed
    parts = [own[i : i + 4] for own in framed for i in range(0, len(own), 4)]
    assert list(Ragged.of(framed).cut(4)) == parts
