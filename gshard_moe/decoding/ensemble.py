"""Opening the models that decode together with another."""

from collections.abc import Sequence

from gshard_moe.cluster.processes import on_leader
from gshard_moe.errors import UserError
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import Record, run_and_step
from gshard_moe.storage.paths import PathName


def load_ensemble(
    first: TrainedModel, names: Sequence[PathName], step: str | int
) -> list[TrainedModel]:
    """Each name is a run folder, or a checkpoint's. A run gives its best if `first` does."""
    if not isinstance(names, list | tuple):
        raise UserError("Pass a list of run folders as the ensemble, not one.")
    models = []
    for name in names:
        path, own_step = run_and_step(name, "best" if step == "best" else "latest")
        record = Record.open(path)
        config = record.config.updated(sharding=first.config.sharding)
        if _language(TrainedModel.of(record, config)) != _language(first):
            raise UserError(
                f"{path} has another vocabulary or prompt than {first.record.path}, so they cannot "
                "decode together. Train the models of an ensemble on one vocabulary."
            )
        models.append(TrainedModel.load(record, own_step, first.mesh, config))
    return models


def digests(models: Sequence[TrainedModel]) -> list[str]:
    return on_leader(lambda: [model.record.checkpoints.digest(model.step) for model in models])


def _language(model: TrainedModel) -> tuple[str, str | None]:
    return model.vocabulary.digest, model.vocabulary.prompt
