from gshard_moe.config import load_config
from gshard_moe.data.corpus.discovery import held_out_corpus, training_corpus


def test_fifty_unequal_languages_and_no_held_out_english_in_training():
    config = load_config("quickstart").data
    corpus = training_corpus(config)
    sizes = corpus.sizes
    assert len(sizes) >= 50 and max(sizes.values()) >= 10 * min(sizes.values())
    seen = {english for bitext in corpus for _, english in bitext.lines()}
    for split in "dev", "test":
        held_out = held_out_corpus(config, split, sizes)
        assert len(held_out) == len(sizes)
        for bitext in held_out:
            pairs = list(bitext.lines())
            assert not seen & {english for _, english in pairs}
            # A locale that fell back to root data would repeat the English.
            assert sum(source == english for source, english in pairs) <= len(pairs) / 4
