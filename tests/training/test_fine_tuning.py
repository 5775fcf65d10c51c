import json
import re

import numpy as np
import pytest

import gshard_moe
from gshard_moe import Translator
from gshard_moe.runs.record import Record
from gshard_moe.runs.resolve import resolve
from gshard_moe.training.fine_tuning import _describe
from tests.commands import metrics, settings
from tests.released.observe import FIRST
from tests.stored import by_name, call, contents, in_process, weights
from tests.training.small_runs import small

GENTLE = 0.0002  # for the rate of `tiny`


@pytest.mark.slow
def test_new_text_and_a_new_target_language(trained, tmp_path, refusal):
    (tmp_path / "t.de").write_text("vor 12 Tagen\n3 Meter\n")
    (tmp_path / "t.en").write_text("12 days back\n3 meters\n")
    (tmp_path / "t.it").write_text("12 giorni fa\n3 metri\n")
    new = settings("data.train=t.{lang}", "data.directions=[de-en,de-it]", "data.batch_rows=8")
    new += settings("train.optimizer={learning_rate: 0.01, warmup_steps: 60}")
    flags, before = [f"--init_from={trained}", "--workdir=run", *new], contents(trained)
    in_process("train", *flags, "--steps=10", "--set=train.keep_checkpoints=1", cwd=tmp_path)
    done = in_process("train", *flags, "--steps=120", cwd=tmp_path)
    assert "Resuming from step 10" in done.stderr and contents(trained) == before
    assert "BLEU on the dev set has fallen" in done.stderr
    assert [line["step"] for line in metrics(tmp_path / "run")[:2]] == [0, 10]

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
    for change, words in [
        ("size=400", "can only add pieces"),
        ("target_size=900", "target_size can have no effect"),
        ("model=other.model", "model can have no effect"),
        ("sample_sentences=9", "sample_sentences can have no effect"),
    ]:
        assert words in refusal(*flags, f"--set=data.vocab.{change}")
    assert not (tmp_path / "new").exists()
    assert "did not start from" in refusal(*flags, f"--workdir={run_copy}")


@pytest.mark.parametrize(
    ("text", "rate", "warmup", "message"),
    [
        ("{}", GENTLE, 10, f"learning rate of {GENTLE}"),
        ("{extends: tiny}", GENTLE, 10, f"learning rate of {GENTLE}"),
        ("{extends: PARENT/config.yaml}", GENTLE, 10, f"learning rate of {GENTLE}"),
        ("{train: {optimizer: {warmup_steps: 70}}}", GENTLE, 70, f"learning rate of {GENTLE}"),
        ("{extends: tiny, train: {optimizer: {learning_rate: 0.01}}}", 0.01, 10, "may forget"),
        ("{train: {optimizer: {learning_rate: 0.001}}}", 0.001, 10, "rate of 0.001"),
    ],
)
def test_the_rate_is_gentle_unless_the_user_sets_one(
    trained, tmp_path, caplog, text, rate, warmup, message
):
    (path := tmp_path / "my.yaml").write_text(text.replace("PARENT", str(trained)))
    parent = Record.open(trained)
    config = resolve(gshard_moe.load_config(path, "train.steps=100"), None, parent, dtype="float32")
    _describe(config, parent, has_new_rows=False)
    optimizer = config.train.optimizer
    assert (optimizer.learning_rate, optimizer.warmup_steps) == (rate, warmup)
    assert message in caplog.text and ("may forget" in caplog.text) == (rate == 0.01)
    assert (config.model, config.data.vocab) == (parent.config.model, parent.config.data.vocab)


def test_a_short_config_gets_the_parents_optimizer_and_batch(tmp_path, capsys):
    (path := tmp_path / "my.yaml").write_text("train: {optimizer: {learning_rate: 0.0001}}")
    parent = Record.open(FIRST / "muon")
    old, new = parent.config, resolve(gshard_moe.load_config(path), None, parent, dtype="float32")
    assert new.train.optimizer == old.train.optimizer.updated(learning_rate=0.0001)
    assert new.data.row_length == old.data.row_length != 128
    call("plan", f"--init_from={parent.path}", f"--config={path}", "--topology=h100:1", "--json")
    assert json.loads(capsys.readouterr().out)["parameters"] < 10**6


@pytest.mark.slow
def test_a_new_script_gets_pieces_and_old_ids_stay(trained, tmp_path, capsys):
    greek = [f"πριν από {n} {unit}" for n in range(60) for unit in ("ημέρες", "ώρες", "μήνες")]
    (tmp_path / "t.el").write_text("\n".join(greek))
    (tmp_path / "t.de").write_text("\n".join(f"vor {n} Tagen" for n in range(len(greek))))
    data = "{directions: de-el, train: 't.{lang}', dev: 't.{lang}', row_length: 32, batch_rows: 8"
    (tmp_path / "my.yaml").write_text(f"data: {data}, vocab: {{size: 670}}}}")
    flags = f"--init_from={trained}", f"--config={tmp_path / 'my.yaml'}"
    call("check", *flags, "--json")
    assert (
        json.loads(capsys.readouterr().out)["directions"]["de-el"]["target"]["byte_fallback"] == 0
    )
    flags = "train", *flags, f"--workdir={tmp_path / 'run'}", "--set=train.eval_sentences=4"
    call(*flags, "--steps=2")
    call(*flags, "--steps=4")

    old, new = Record.open(trained).vocabulary, Record.open(tmp_path / "run").vocabulary
    assert new.sizes == (670, None) and (new.ends, new.start("en")) == (old.ends, old.start("en"))
    assert new.encode_target(["12 days ago"]) == old.encode_target(["12 days ago"])
    [before], [after] = (vocabulary.source.encode(["ημέρες"]) for vocabulary in (old, new))
    assert len(after) < len(before) / 3 and new.decode_target(after) == "ημέρες"
    assert new.writable()[after].all() and not new.writable()[new.start("el")]
    old_table, table = (
        weights(trained)["embedding.table"],
        weights(tmp_path / "run", 0)["embedding.table"],
    )
    np.testing.assert_equal(table[: old.sizes[0]], old_table[: old.sizes[0]])
    rho = next(i for i in range(670) if new.piece(i, "source") == "ρ")
    np.testing.assert_allclose(table[rho], old_table[old.source.encode(["ρ"])[0][1:]].mean(0), 1e-6)

    lines = metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == [0, 2, 4]
    assert all({"dev_bleu/de-el", "parent_dev_bleu/fr-en"} <= line.keys() for line in lines)
    assert lines[-1]["learning_rate"] <= GENTLE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "moving"),
    [
        ("all_but_experts", r".*feed_forward\.w[iov]"),
        ("[routers, embeddings]", r"decoder\.(?!.*feed_forward\.(wg|bias)).*"),
    ],
)
def test_frozen_parts_stay_and_have_no_moments(parts, moving, tmp_path):
    rates = "train.optimizer={weight_decay: 0.1, warmup_steps: 0}", "model.routing.balance=bias"
    config = small(f"train.freeze={parts}", "train.microbatches=2", *rates)
    with gshard_moe.Trainer(config, tmp_path) as trainer:
        before = by_name(trainer.state.weights)
        trainer.train_step()
        trainer.save()
        after, moments = map(by_name, trainer.state)
    moved = {name for name in before if (before[name] != after[name]).any()}
    assert moved == {name for name in before if re.fullmatch(moving, name)}
    assert moved == {name.rpartition(".")[0] for name in moments}
    with gshard_moe.Trainer(config, tmp_path) as trainer:
        assert trainer.step == 1
    with pytest.raises(gshard_moe.UserError, match=r"train\.freeze"):
        gshard_moe.Trainer(small(*rates), tmp_path)
