"""Sending a run's settings and metrics to MLflow, with a callback.

pip install mlflow
python examples/mlflow_tracking.py tiny runs/tracked train.steps=200
mlflow ui
"""

import sys

import mlflow

import gshard_moe


def log_to_mlflow(step: int, metrics: dict[str, float]) -> None:
    # MLflow takes no colon in a name, as in `dev_bleu/pt-BR:en`.
    mlflow.log_metrics({name.replace(":", " "): x for name, x in metrics.items()}, step=step)


def main(preset: str, workdir: str, *overrides: str) -> None:
    config = gshard_moe.load_config(preset, overrides)
    with mlflow.start_run(run_name=workdir):
        mlflow.log_params(dict(config.leaves()))
        gshard_moe.train(config, workdir, callbacks=[log_to_mlflow])


if __name__ == "__main__":
    main(*sys.argv[1:])
