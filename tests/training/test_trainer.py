"""Training from Python."""

import io
import signal

import jax
import jax.numpy as jnp
import pytest

import gshard_moe
from gshard_moe import Trainer, UserError
from gshard_moe.runs.ranking import Patience
from tests.commands import metrics
from tests.training.small_runs import losses, saved, small


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Its folder, and the calls that its callback got."""
    folder, calls = tmp_path_factory.mktemp("unbroken"), []
    gshard_moe.train(small(), folder, [lambda step, found: calls.append({"step": step} | found)])
    return folder, calls


def test_callbacks_get_each_logged_step_once_with_its_dev_scores(unbroken):
    folder, calls = unbroken
    assert calls == metrics(folder)
    assert [call["step"] for call in calls] == [2, 4, 6, 8, 10, 12]
    assert [call["step"] for call in calls if "dev_loss" in call] == [4, 8, 12]
    assert saved(folder) == [8, 10, 12]


def test_only_true_ends_a_run_which_then_resumes_exactly(unbroken, tmp_path):
    callbacks = [
        lambda step, found: io.StringIO().write("text"),
        lambda step, found: jnp.ones(2),
        lambda step, found: jnp.int32(step) == 6,
    ]
    assert gshard_moe.train(small(), tmp_path, callbacks) == 6
    assert saved(tmp_path) == [4, 5, 6]
    assert gshard_moe.train(small(), str(tmp_path)) == 12
    assert losses(tmp_path) == losses(unbroken[0])


def test_a_failing_callback_leaves_no_handler_and_no_lock(tmp_path):
    def handlers():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    before = handlers()
    with pytest.raises(ZeroDivisionError):
        gshard_moe.train(small(), tmp_path, [lambda step, found: 1 / (step - 6)])
    assert handlers() == before
    for _ in range(2):
        trainer = Trainer(small(), tmp_path)
        assert trainer.step == 5
        trainer.close()


def test_an_interrupt_saves_and_raises(tmp_path):
    with pytest.raises(gshard_moe.Stopped, match="Saved step 3"):
        gshard_moe.train(small(), tmp_path, [lambda *_: signal.raise_signal(signal.SIGINT)])
    assert saved(tmp_path) == [3]


def test_a_signal_at_the_last_step_is_not_lost(tmp_path):
    def terminate(step, found):
        if step == 12:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(gshard_moe.Stopped) as stop:
        gshard_moe.train(small(), tmp_path, terminate)
    assert (stop.value.signal, stop.value.finished, saved(tmp_path)[-1]) == (15, True, 12)


def test_one_override_needs_no_list_and_a_name_is_no_config(tmp_path):
    assert gshard_moe.load_config("tiny", "train.steps=5").train.steps == 5
    with pytest.raises(UserError, match="as `load_config` returns; got 'tiny'"):
        gshard_moe.train("tiny", tmp_path)


def test_an_own_loop_equals_ours(unbroken, tmp_path):
    with Trainer(small(), tmp_path) as trainer:
        while trainer.step < 12:
            trainer.log(trainer.train_step() | {"mine": 1})
        trainer.save()
        scores = trainer.validate()
        with pytest.raises(UserError, match="at its last step, 12"):
            trainer.train_step()
    assert losses(tmp_path).items() >= losses(unbroken[0]).items()
    assert scores == dict.fromkeys(["dev_loss", "dev_loss/en"], unbroken[1][-1]["dev_loss"])
    assert metrics(tmp_path)[-1]["mine"] == 1 and saved(tmp_path) == [12]
    with pytest.raises(UserError, match="closed"):
        trainer.log({"late": 1})


def test_patience_counts_across_a_resume(tmp_path):
    def frozen(patience):
        """No weight moves, so no validation beats the first."""
        overrides = "train.optimizer.learning_rate=1e-30", "train.eval_every=2"
        return small(*overrides, f"train.patience={patience}")

    assert gshard_moe.train(frozen(3), tmp_path, [lambda step, found: step == 6]) == 6
    assert gshard_moe.train(frozen(3), tmp_path) == 8
    assert gshard_moe.train(frozen(3), tmp_path) == 8
    assert gshard_moe.train(frozen(4), tmp_path) == 10
    assert 2 in saved(tmp_path)  # the best


def test_bleu_decides_before_loss_and_a_new_best_restores_patience():
    scores = [(10, 3.0), (9, 2.0), (10, 2.5), (10, None), (9, 1.0)]
    patience = Patience(2, [])
    found = [patience(i, {"dev_bleu": b, "dev_loss": loss}) for i, (b, loss) in enumerate(scores)]
    assert found == [False, False, False, False, True] and patience.best_step == 2


@pytest.mark.parametrize("override", ["data.dev=null", "train.eval_every=0"])
def test_patience_needs_validation(override, tmp_path):
    with pytest.raises(UserError, match="counts validations"):
        gshard_moe.train(small("train.patience=2", override), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", gshard_moe.__all__)
def test_each_public_name_loads_and_is_explained(name):
    found = getattr(gshard_moe, name)
    assert found.__name__ == name and found.__doc__


def test_a_workdir_alone_resumes_its_run(unbroken, tmp_path):
    gshard_moe.train(small(), tmp_path, [lambda step, found: step == 6])
    assert gshard_moe.train(None, tmp_path) == 12 and losses(tmp_path) == losses(unbroken[0])


def test_validation_leaves_no_copy_of_the_weights(run_copy):
    with Trainer(gshard_moe.load_run_config(workdir=run_copy), run_copy) as trainer:
        before = sum(x.nbytes for x in jax.live_arrays())
        trainer.validate()
        weights = sum(x.nbytes for x in jax.tree.leaves(trainer.state.weights))
        assert sum(x.nbytes for x in jax.live_arrays()) - before < weights / 2
