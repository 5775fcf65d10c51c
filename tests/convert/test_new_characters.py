"""Fine-tuning gives a piece to each character that the vocabulary would lose."""

import numpy as np
import pytest

import gshard_moe
from gshard_moe.config import Direction
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.data.tokenizers.growth import grown, vocabulary_for
from gshard_moe.runs.record import Record
from gshard_moe.storage.paths import as_path
from gshard_moe.training.fine_tuning import start_from, with_rows
from tests.convert.public_models import readme_program
from tests.stored import weights

# Each line, and how a tokenizer with NFKC reads it. None of the parents has these signs.
LINES = {
    "Es { $n } <b>ññ</b>": "Es { $n } <b>ññ</b>",
    "Das I\u0302": "Das Î",
    "½ µ": "1⁄2 μ",
    "می\u200cرود": "می\u200cرود",
    "üü Tw": "üü Tw",  # which one side of Marian has
}


def tuning(parent, folder, lines, *overrides):
    for language in "en", "de":
        (folder / f"t.{language}").write_text("\n".join(lines), "utf-8")
    data = f"data.train={folder}/t.{{lang}}", "data.directions=[en-de]"
    config = gshard_moe.load_run_config(None, [*data, *overrides], init_from=parent)
    record = Record.open(parent)
    return config, record.config, record.vocabulary, training_corpus(config.data)


@pytest.mark.parametrize("name", ["t5", "mt5", "m2m100", "marian", "marian_two_tables"])
def test_no_character_is_lost(public, name, tmp_path):
    parent = public(name)[1]
    old, (new, _) = Record.open(parent).vocabulary, vocabulary_for(*tuning(parent, tmp_path, LINES))
    for before, after in (old.source, new.source), (old.target, new.target):
        found = after.ragged(new.normalized(list(LINES)))
        assert list(map(after.decode, found)) == list(LINES.values())
        assert all(after.piece(i) == before.piece(i) for i in range(before.size))
        assert {"µ", "½", "\u0302"}.isdisjoint(map(after.piece, range(after.size)))


def test_the_whole_text_is_read(public, tmp_path):
    lines = ["ñ", *["Das Haus"] * 50]
    count = Record.open(public("t5")[1]).vocabulary.sizes[0] + 9
    size = f"data.vocab={{size: {count}, sample_sentences: 2}}"
    new, _ = vocabulary_for(*tuning(public("t5")[1], tmp_path, lines, size))
    assert new.decode_target(new.encode_target(["ñ"])[0]) == "ñ"


def test_bytes_need_no_pieces(trained, tmp_path):
    new, _ = vocabulary_for(*tuning(trained, tmp_path, LINES))
    assert new.source.digest == Record.open(trained).vocabulary.source.digest


def test_characters_with_the_same_bytes_start_apart(trained, tmp_path):
    old, corpus = Record.open(trained).vocabulary, tuning(trained, tmp_path, ["中", "䭸"])[-1]
    new, changes = grown(old, corpus, (old.sizes[0] + 2, None), 100)
    table_VM = weights(trained)["embedding.table"][: old.sizes[0]]
    one_M, other_M = with_rows(table_VM, new.sizes[0], [change[1] for change in changes])[-2:]
    assert np.linalg.norm(one_M - other_M) > np.linalg.norm(one_M) / 2


@pytest.mark.parametrize("name", ["madlad", "marian_two_tables"])
@pytest.mark.slow
def test_new_characters_start_apart_and_are_exported(public, name, tmp_path):
    config, *_, corpus = tuning(public(name)[1], tmp_path, LINES)
    for run in "run", "again":
        start_from(Record.open(public(name)[1]), config, corpus, as_path(tmp_path / run), None)
    found, new = weights(tmp_path / "run"), Record.open(tmp_path / "run").vocabulary
    np.testing.assert_equal(found, weights(tmp_path / "again"))
    tables = [key for key in found if key.endswith(("embedding.table", "embedding.output"))]
    assert len(tables) == 2
    for key in tables:
        side = new.source if key.startswith("source") else new.target
        row_NM = found[key][[i for i in range(side.size) if side.piece(i) in tuple("<>{}ñ")]]
        row_NM /= np.linalg.norm(row_NM, axis=1, keepdims=True)
        assert len(row_NM) == 5 and np.triu(row_NM @ row_NM.T, 1).max() < 0.8

    texts = new.normalized(list(LINES))
    expected, _ = new.encode(Direction("en", "de"), texts, texts, 64)
    for format in "transformers", "ctranslate2":
        gshard_moe.export(tmp_path / "run", tmp_path / format, format=format)
        program = readme_program(tmp_path / format)
        for text, ids in zip(texts, expected, strict=True):
            tokens = [*program["PREFIX"], *program["tokenizer"].tokenize(text), program["END"]]
            assert tokens == [new.piece(i, "source") for i in ids]
        program["translate"](texts[0])
