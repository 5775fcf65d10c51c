import pytest

from gshard_moe import UserError, load_config
from gshard_moe.experiments.arms import by_value
from tests.released.observe import COMMANDS, STEPS, in_copy


def test_values_may_hold_commas_and_make_plain_folder_names():
    arms = by_value(load_config("tiny"), "data.directions = [de-en, fr-en], [de-en]")
    assert [arm.config.data.directions for arm in arms] == [("de-en", "fr-en"), ("de-en",)]
    assert [arm.name for arm in arms] == ["directions=_de-en_fr-en_", "directions=_de-en_"]


def test_other_training_text_keeps_the_test_set():
    config = load_config("tiny")
    _, arm = by_value(config, "data.train=cldr,/more/t.{lang}")
    assert arm.config.data.test == config.data.test and "/" not in arm.name


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ("model.dropout", "two or more values"),
        ("model.dropout=0.1", "two or more values"),
        ("model.dropout=0,,0.1", "two or more values"),
        ("model.dropout=0.1,0.10", "cannot tell dropout=0.1 from dropout=0.10"),
        ("model.dropuot=0,0.1", "Did you mean"),
        ("model.dropout=0,2", "model.dropout"),
        ("seed=1,2", "--seeds"),
    ],
)
def test_mistakes(vary, words):
    with pytest.raises(UserError, match=words):
        by_value(load_config("tiny"), vary)


def test_runs_on_other_text_are_not_compared(refusal):
    with in_copy("ffb4b15") as folder:
        for path in folder.glob("text/train.*"):
            path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
        flags = "--workdir=sweep", f"--steps={STEPS}", "--num_experts=4,8"
        assert "trained on other text" in refusal(*COMMANDS["sweep"], *flags)
        assert not (folder / "sweep/e8").exists()
        flags = "--workdir=teacher", "--input=text/dev.de", "--output=sweep/timing.json"
        assert "belongs to a sweep" in refusal("translate", *flags)
