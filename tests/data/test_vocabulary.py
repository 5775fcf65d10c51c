import random

import pytest

from gshard_moe.config import DataConfig, Direction
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.data.tokenizers import word_memo
from gshard_moe.data.tokenizers.imported import read_vocabulary
from gshard_moe.data.tokenizers.vocabulary import build_vocabulary
from gshard_moe.errors import UserError


@pytest.fixture
def build(write, tmp_path):
    def build(german="ein Hund\nzwei Hunde", directions="de-en", tag=None, normalize=True, **vocab):
        write("t.de", german), write("t.en", "one dog\ntwo dogs")
        source = {"path": f"{tmp_path}/t.{{lang}}", "tag": tag}
        config = DataConfig(train=source, directions=directions, vocab=vocab, normalize=normalize)
        return build_vocabulary(config, training_corpus(config))

    return build


def source_ids(vocabulary, text, target_language, tag=None):
    [ids], _ = vocabulary.encode_pairs(Direction("fr", target_language), [text], [""], tag)
    return ids


@pytest.mark.parametrize(
    "text", ["你好，世界！（１）", "ශ්\u200dරී", "می\u200cخواهم", "ﬁ ½ 🙂 <unk> </s>"]
)
def test_unseen_text_comes_back_unchanged(build, text):
    vocabulary = build()
    [ids] = vocabulary.encode_target([text])
    assert vocabulary.writable()[ids].all()
    assert vocabulary.decode_target(ids[:-1]) == text


def test_training_text_is_normalised_unless_the_config_says_not_to(build):
    marked, plain = "\u200eein\xa0Hu\xadnd la\u0308uft", "ein Hund läuft"
    vocabulary = build(f"{marked}\nzwei")
    assert vocabulary.digest == build(f"{plain}\nzwei").digest
    assert source_ids(vocabulary, marked, "en") == source_ids(vocabulary, plain, "en")
    raw = build(f"{marked}\nzwei", normalize=False)
    assert raw.decode_target(raw.encode_target([marked])[0][:-1]) == marked


def test_size_is_an_upper_bound(build):
    assert build(size=32000).sizes[0] < 400
    many = "".join(map(chr, range(0x4E00, 0x4E00 + 900)))
    vocabulary = build(f"{many}\nzwei", size=300)
    assert vocabulary.sizes[0] <= 300
    assert vocabulary.decode_target(vocabulary.encode_target([many])[0][:-1]) == many


def test_tags_tell_target_languages_and_sources_apart(build):
    vocabulary = build(directions=["de-en", "en-de"], tag="bt")
    plain, german = source_ids(vocabulary, "dog", "en"), source_ids(vocabulary, "dog", "de")
    tagged = source_ids(vocabulary, "dog", "en", "bt")
    assert plain[0] != german[0] and plain[1:] == german[1:] == tagged[2:]
    assert vocabulary.start("en") != vocabulary.start("de")
    assert len({*tagged[:2], german[0], *vocabulary.ends}) == 4
    assert max(tagged) == vocabulary.sizes[0] - 1


def test_separate_vocabularies_are_stored_and_can_be_given(build, write, tmp_path):
    vocabulary = build(target_size=300)
    assert vocabulary.source.digest != vocabulary.target.digest
    paths = [write(name, content) for name, content in vocabulary.files().items()]
    stored = read_vocabulary(lambda name: (tmp_path / name).read_bytes(), tmp_path)
    assert stored.digest == vocabulary.digest
    assert build("x\ny", model=paths[0], target_model=paths[1]).digest == vocabulary.digest
    with pytest.raises(UserError, match="not a SentencePiece model"):
        build(model=paths[2])


@pytest.mark.parametrize("limit", [{}, {"_SLOT_BITS": 3}, {"_MOST_TOKENS": 10}])
def test_many_sentences_get_the_ids_that_each_gets_alone(build, monkeypatch, limit):
    for name, value in limit.items():
        monkeypatch.setattr(word_memo, name, value)
    pieces, rng = build().source, random.Random(0)
    parts = ["ein", "Hund", "e", "dogs", " ", " ", "  ", "\t", "\xa0", "12", "中", ","]
    parts += ["Hundehun", "Hundehund" * 4, "e" * 63]  # words are hashed by 8 bytes, up to 64
    texts = ["".join(rng.choices(parts, k=rng.randrange(9))) for _ in range(3000)]
    for sentences in texts, texts[::-1], [*texts, "a\u2581 b"]:
        assert pieces.encode(sentences) == [pieces.encode([text])[0] for text in sentences]
