"""Sending a run's settings and metrics to MLflow, or to Weights & Biases."""

import contextlib
import importlib.util
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pydantic
from etils import epath

from gshard_moe.config import Config
from gshard_moe.errors import Stopped, UserError
from gshard_moe.runs.record import Record
from gshard_moe.storage.cache import json_digest

log = logging.getLogger(__name__)

Log = Callable[[int, Mapping[str, float]], None]

_TAG = "gshard_moe.run"
# It takes no colon, as in `dev_bleu/pt-BR:en`, and its file store makes a folder at a slash.
_FOR_MLFLOW = str.maketrans(":/", " .")
_PATHS = {
    *("data.train", "data.dev", "data.test", "data.prepared", "data.checksums"),
    *("data.vocab.model", "data.vocab.target_model"),
}


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        if not importlib.util.find_spec(name):
            raise UserError(f"train.trackers has {name}, which is missing: pip install {name}")


@contextlib.contextmanager
def tracking(path: epath.Path, step: int) -> Iterator[list[Log]]:
    """Opens the trackers of a run that has started. A resumed run goes on with the same records."""
    record = Record.open(path)
    # A copy of the folder may train otherwise, and so gets a record of its own.
    key = json_digest([str(path), record.history()[0].get("time")])[:16]
    settings = _settings(record.config)
    with contextlib.ExitStack() as stack:
        logs = []
        for name in record.config.train.trackers:
            try:
                own = stack.enter_context(_TRACKERS[name](path.name, key, settings))
            except Exception as error:  # each library has its own kinds
                if not step:
                    raise UserError(f"Cannot start {name}: {error}") from None
                log.warning("Cannot start %s, so the run resumes without it: %s", name, error)
                continue
            logs.append(_forgiving(name, own))
        yield logs


@contextlib.contextmanager
def _mlflow(name: str, key: str, settings: Mapping[str, Any]) -> Iterator[Log]:
    import mlflow

    earlier = mlflow.search_runs(filter_string=f"tags.`{_TAG}` = '{key}'", output_format="list")
    if earlier:
        run = mlflow.start_run(earlier[0].info.run_id)
    else:
        run = mlflow.start_run(run_name=name, tags={_TAG: key})
        mlflow.log_params(dict(settings))  # which MLflow does not let a resume change

    def write(step: int, metrics: Mapping[str, float]) -> None:
        named = {metric.translate(_FOR_MLFLOW): value for metric, value in metrics.items()}
        mlflow.log_metrics(named, step=step, run_id=run.info.run_id)

    with _ending(mlflow.end_run):
        yield write


@contextlib.contextmanager
def _wandb(name: str, key: str, settings: Mapping[str, Any]) -> Iterator[Log]:
    import wandb

    private = wandb.Settings(console="off", x_disable_meta=True)  # both may name the corpus
    run = wandb.init(name=name, id=key, resume="allow", reinit="create_new", settings=private)
    run.config.update(dict(settings), allow_val_change=True)
    run.define_metric("*", step_metric="step")  # its own step cannot go back, as a resume may
    with _ending(lambda status: run.finish(exit_code=int(status == "FAILED"))):
        yield lambda step, metrics: run.log({**metrics, "step": step})


@contextlib.contextmanager
def _ending(end: Callable[[str], object]) -> Iterator[None]:
    status = "FAILED"
    try:
        yield
        status = "FINISHED"
    except (Stopped, KeyboardInterrupt):
        status = "KILLED"
        raise
    finally:
        try:
            end(status)
        except Exception as error:
            log.warning("A tracker could not be closed: %s", error)


def _forgiving(name: str, write: Log) -> Log:
    """A tracker that fails must not end the training."""

    def tried(step: int, metrics: Mapping[str, float]) -> None:
        try:
            write(step, metrics)
        except Exception as error:
            log.warning("%s did not get the metrics of step %d: %s", name, step, error)

    return tried


def _settings(config: Config) -> dict[str, Any]:
    """By dotted keys. Paths are left out, as a URL may hold a password."""
    leaves = {key: value for key, value in config.leaves() if key not in _PATHS}
    return pydantic.TypeAdapter(dict[str, Any]).dump_python(leaves, mode="json")


_TRACKERS = {"mlflow": _mlflow, "wandb": _wandb}
