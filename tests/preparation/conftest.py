import pytest

from gshard_moe.preparation import shard_tasks
from tests.preparation.corpus import write_corpus


@pytest.fixture(autouse=True)
def _in_a_folder_with_text(tmp_path, monkeypatch):
    write_corpus(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tokenized(monkeypatch):
    """The number of pairs in each chunk that this process tokenises."""
    sizes, tokenize = [], shard_tasks.tokenize_chunk

    def counting(job, vocabulary, sides):
        sizes.append(len(sides[0]))
        return tokenize(job, vocabulary, sides)

    monkeypatch.setattr(shard_tasks, "tokenize_chunk", counting)
    return sizes
