"""An unlucky user loses no model."""

import json
import os
import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import gshard_moe
from gshard_moe import RunError, Trainer, UserError
from gshard_moe.runs import arrays
from gshard_moe.storage import paths
from gshard_moe.training import inputs
from tests.commands import metrics
from tests.stored import call, contents, weights
from tests.training.small_runs import losses, saved, small

SPARE = "train={keep_checkpoints: 1, eval_every: 0, checkpoint_every: 3}"
HIGH_RATE = "train.optimizer={learning_rate: 1000, warmup_steps: 0}"
ODD = "Projects [old] *?%41#{}{x}'\"**"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    gshard_moe.train(small(SPARE), folder := tmp_path_factory.mktemp("original"))
    assert saved(folder) == [12]
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def test_any_character_may_stand_in_any_path(tmp_path, monkeypatch):
    (folder := tmp_path / ODD).mkdir()
    (neighbour := tmp_path / ODD.replace("*", "x")).mkdir()  # which a pattern would match
    (folder / "t.en").write_text("".join(f"There are {n} cats.\n" for n in range(200)))
    (neighbour / "t.en").write_text("A dog.\n")
    (neighbour / "t.fr").write_text("Un chien.\n")
    (folder / "my.yaml").write_text(
        "{extends: tiny_lm, data: {train: 't*.{lang}', directions: xx}}"
    )
    monkeypatch.setenv("GSHARD_MOE_CACHE", str(folder / "cache"))
    data = gshard_moe.load_config(folder / "my.yaml").data
    config = small(SPARE)
    config = config.updated(data=data.updated(batch_rows=8, row_length=32))
    run, exported = folder / "lr[0.01]", folder / "[a]"
    gshard_moe.train(config, run)
    assert saved(run) == [12] and (run / "checkpoints/12/weights/manifest.ocdbt").exists()
    assert gshard_moe.TrainedModel.load(run).directions == {("", "en"): 200}
    gshard_moe.export(run, exported)
    np.testing.assert_equal(weights(exported), weights(run))


def test_a_divergence_keeps_the_last_sound_checkpoint_and_says_how_to_go_on(run):
    before = contents(run / "checkpoints/12")
    with pytest.raises(RunError, match="Checkpoint 12 is the last sound one") as failure:
        gshard_moe.train(small(SPARE, HIGH_RATE, "train.steps=200"), run)
    assert saved(run) == [12] and contents(run / "checkpoints/12") == before
    advice = shlex.split(str(failure.value).partition("run: gshard-moe ")[2])
    assert advice[-1].endswith(f"learning_rate={small().train.optimizer.learning_rate}")
    call(*advice, "--steps=16")
    assert saved(run) == [16] and losses(run)[16] < 2 * losses(run)[12]


@pytest.mark.parametrize("steps", [13, 18])
def test_a_run_that_ends_before_it_is_stopped_keeps_a_sound_checkpoint(run, steps, caplog):
    gshard_moe.train(small(SPARE, HIGH_RATE, f"train.steps={steps}"), run)
    assert saved(run) == [12, steps]
    assert ("Checkpoint 12 is from before that" in caplog.text) == (steps == 18)


def test_a_checkpoint_that_does_not_read_back_removes_no_other(run, tmp_path, monkeypatch):
    monkeypatch.delattr(paths.LocalPath, "glob")  # so that Orbax fails without a word
    run = run.rename(tmp_path / "[run]")
    with pytest.raises(RunError, match="cannot be read back"):
        gshard_moe.train(small(SPARE, "train.steps=30"), run)
    assert saved(run) == [12, 15]
    monkeypatch.undo()

    # The first release left its checkpoints so, and they open unchanged.
    assert not (run / "checkpoints/15/weights/manifest.ocdbt").exists()
    before = contents(run / "checkpoints")
    with Trainer(small(SPARE, "train.steps=30"), run) as trainer:
        assert trainer.step == 15
    assert contents(run / "checkpoints") == before


def test_an_export_that_does_not_read_back_is_no_success(original, tmp_path, monkeypatch):
    read = arrays.read_part
    monkeypatch.setattr(arrays, "read_part", lambda *where: read(*where) + 1)
    with pytest.raises(RunError, match="differs from what was written"):
        gshard_moe.export(original, tmp_path / "out")
    with pytest.raises(UserError, match="holds no run"):
        gshard_moe.TrainedModel.load(tmp_path / "out")


def test_a_cache_that_is_damaged_during_a_run_ends_it(run, tmp_path, monkeypatch):
    monkeypatch.setenv("GSHARD_MOE_CACHE", str(tmp_path / "cache"))
    config = small(SPARE, "train.steps=15")
    with pytest.raises(RunError, match="is damaged"), Trainer(config, run) as trainer:
        [rows] = tmp_path.glob("cache/rows/*.npy")
        rows.write_bytes(bytes(rows.stat().st_size))
        trainer.train_step()
    assert gshard_moe.train(config, run) == 15 and losses(run)[15] > 1


def test_a_batch_without_real_tokens_is_an_error(run, monkeypatch):
    feed = inputs.feed

    def emptied(*arguments):
        return ({name: x * 0 for name, x in batch.items()} for batch in feed(*arguments))

    monkeypatch.setattr(inputs, "feed", emptied)
    with pytest.raises(RunError, match="step 13 has no real tokens"):
        gshard_moe.train(small(SPARE, "train.steps=30"), run)
    assert saved(run) == [12]


@pytest.mark.parametrize("gone", ["checkpoints", "checkpoints/12"])
def test_a_run_whose_checkpoints_are_gone_does_not_start_again(run, gone):
    shutil.rmtree(run / gone)
    before = contents(run)
    with pytest.raises(UserError, match=r"checkpoints of .* are gone"):
        gshard_moe.train(small(SPARE), run)
    assert contents(run) == before


def as_released(run):
    """Without what the first release did not record."""
    (run / "history.jsonl").unlink()
    for path in run / "run.json", *run.glob("checkpoints/*/info/metadata"):
        facts = json.loads(path.read_text()).items()
        path.write_text(
            json.dumps({k: v for k, v in facts if k not in ("progress", "has_checkpoint")})
        )


def test_nor_does_one_of_the_first_release(run):
    as_released(run)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match=r"checkpoints of .* are gone"):
        gshard_moe.train(small(SPARE), run)


def test_a_run_that_diverged_under_the_first_release_keeps_its_sound_checkpoint(run):
    gshard_moe.train(small(SPARE, HIGH_RATE, "train.steps=18"), run)
    as_released(run)
    with pytest.raises(RunError, match="Checkpoint 12 is the last sound one"):
        gshard_moe.train(small(SPARE, HIGH_RATE, "train.steps=90"), run)
    assert saved(run) == [12]


def test_an_edited_line_of_the_history_is_named(run, caplog):
    path = run / "history.jsonl"
    path.write_text(path.read_text().replace('"config": {', '"config": {"remarks": 1, '))
    gshard_moe.train(small(SPARE, "train.steps=14"), run)
    assert "history.jsonl is broken at line 1" in caplog.text


def test_a_run_that_never_saved_starts_again_and_keeps_its_metrics(tmp_path, caplog):
    with Trainer(small(SPARE), tmp_path) as trainer:
        trainer.log(trainer.train_step())
    before = (tmp_path / "metrics.jsonl").read_text()
    gshard_moe.train(small(SPARE), tmp_path)
    assert "goes on from step 0" in caplog.text
    assert (tmp_path / "metrics.discarded.jsonl").read_text() == before


@pytest.mark.parametrize("broken", [b'{"step": 3, "lo', b"\0\xff\0", b"[3]", b'{"step": "3"}'])
def test_a_broken_line_of_metrics_costs_only_itself(run, broken, caplog):
    first, *others = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join([first, broken, b"\n", *others]))
    gshard_moe.train(small(SPARE, "train.steps=14"), run)
    assert caplog.text.count("metrics.jsonl is broken at line 2") == 1
    assert [line["step"] for line in metrics(run)] == [2, 4, 6, 8, 10, 12, 14]
    assert (run / "metrics.discarded.jsonl").read_bytes() == broken + b"\n"


@pytest.mark.parametrize(
    "output",
    [
        "checkpoints/12",
        "checkpoints/400",
        "config.yaml",
        "eval",
        "teacher.json",
        "teacher_translations/a",
    ],
)
def test_no_output_takes_the_place_of_a_runs_own(run, output, tmp_path, refusal):
    before = contents(run)
    os.symlink(run, link := tmp_path / "link")
    for command in (
        ["export", f"--workdir={run}", f"--output={link / output}"],
        ["resize", f"--workdir={run}", f"--output={run / output}", "--num_experts=16"],
        ["translate", f"--workdir={run}", f"--output={run / output}"],
        ["translate", f"--workdir={run}", f"--routes={run / output}"],
        ["clean", "--config=tiny", f"--output={run / output}"],
        ["train", "--config=tiny", f"--workdir={run / output}"],
    ):
        assert "belongs to the run in" in refusal(*command)
    assert contents(run) == before


@pytest.mark.skipif(not os.access("/", os.W_OK), reason="needs the right to make /hf")
def test_a_local_folder_may_have_the_name_of_a_scheme(original):
    is_new = not os.path.exists("/hf")
    os.makedirs("/hf", exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir="/hf") as folder:
            run = shutil.copytree(original, Path(folder, "run"))
            gshard_moe.train(small(SPARE, "train.steps=14"), run)
            gshard_moe.export(run, f"{folder}/out")
            assert saved(run) == [14]
            np.testing.assert_equal(weights(f"{folder}/out"), weights(run))
    finally:
        if is_new:
            os.rmdir("/hf")
