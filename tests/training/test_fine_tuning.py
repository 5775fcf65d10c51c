import numpy as np
import pytest

from gshard_moe import Translator
from tests.commands import command, metrics, settings
from tests.stored import contents, weights


@pytest.mark.slow
def test_new_text_and_a_new_target_language(trained, tmp_path, refusal):
    (tmp_path / "t.de").write_text("vor 12 Tagen\n3 Meter\n")
    (tmp_path / "t.en").write_text("12 days back\n3 meters\n")
    (tmp_path / "t.it").write_text("12 giorni fa\n3 metri\n")
    new = settings("data.train=t.{lang}", "data.directions=[de-en,de-it]", "data.batch_rows=8")
    flags, before = [f"--init_from={trained}", "--workdir=run", *new], contents(trained)
    command("train", *flags, "--steps=10", "--set=train.keep_checkpoints=1", cwd=tmp_path)
    done = command("train", *flags, "--steps=120", cwd=tmp_path)
    assert "Resuming from step 10" in done.stderr and contents(trained) == before
    assert metrics(tmp_path / "run")[0]["step"] == 10

    other = "--init_from=other", f"--workdir={tmp_path / 'run'}"
    assert "did not start from" in refusal("train", *other)

    old, first = weights(trained), weights(tmp_path / "run", 0)
    translator = Translator.load(tmp_path / "run")
    english, italian = map(translator.vocabulary.start, ["en", "it"])
    rows = [*range(italian), english]
    np.testing.assert_equal(
        first.pop("embedding.table")[: italian + 1], old.pop("embedding.table")[rows]
    )
    np.testing.assert_equal(first, old)
    assert translator.translate(["vor 12 Tagen"], "en") == ["12 days back"]
    assert translator.translate(["vor 12 Tagen"], "it") == ["12 giorni fa"]


def test_mistakes_write_nothing(trained, run_copy, tmp_path, refusal):
    flags = ["train", f"--init_from={trained}", f"--workdir={tmp_path / 'new'}"]
    assert "use `resize`" in refusal(*flags, "--num_experts=16")
    assert "model.width is 32 there, not 64" in refusal(*flags, "--config=quickstart")
    assert "gone.de" in refusal(*flags, "--set=data.train=gone.{lang}")
    assert "holds no run" in refusal(*flags, "--init_from=nowhere")
    assert not (tmp_path / "new").exists()
    assert "did not start from" in refusal(*flags, f"--workdir={run_copy}")
