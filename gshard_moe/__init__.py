"""Sharded mixture-of-experts translation models in JAX. docs/python.md is the guide."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gshard_moe.config import Config, load_config
    from gshard_moe.convert.export import export
    from gshard_moe.convert.importing import import_model
    from gshard_moe.convert.resize import resize
    from gshard_moe.data.formats.readers import SourceFile, register_reader
    from gshard_moe.decoding import Generator, Translator
    from gshard_moe.decoding.files import score_files, translate_file
    from gshard_moe.doctor.checks import diagnose
    from gshard_moe.errors import RunError, Stopped, UserError
    from gshard_moe.evaluation.compare import compare
    from gshard_moe.evaluation.evaluate import evaluate
    from gshard_moe.evaluation.watch import watch
    from gshard_moe.experiments.distill import distill
    from gshard_moe.experiments.scale import scale
    from gshard_moe.experiments.sweep import run_sweep
    from gshard_moe.metrics.registry import register_metric
    from gshard_moe.planning.plan import plan
    from gshard_moe.plugins import load_plugin
    from gshard_moe.preparation.clean import clean
    from gshard_moe.preparation.prepare import check, prepare
    from gshard_moe.report.page import report_data, write_report
    from gshard_moe.routing.router import register_router
    from gshard_moe.runs.model import TrainedModel
    from gshard_moe.runs.resolve import load_run_config
    from gshard_moe.serving.server import serve
    from gshard_moe.training.loop import train
    from gshard_moe.training.objective import register_objective
    from gshard_moe.training.trainer import Trainer

__all__ = [
    "Config",
    "Generator",
    "RunError",
    "SourceFile",
    "Stopped",
    "TrainedModel",
    "Trainer",
    "Translator",
    "UserError",
    "check",
    "clean",
    "compare",
    "diagnose",
    "distill",
    "evaluate",
    "export",
    "import_model",
    "load_config",
    "load_plugin",
    "load_run_config",
    "plan",
    "prepare",
    "register_metric",
    "register_objective",
    "register_reader",
    "register_router",
    "report_data",
    "resize",
    "run_sweep",
    "scale",
    "score_files",
    "serve",
    "train",
    "translate_file",
    "watch",
    "write_report",
]

_MODULES = {
    "Config": "config",
    "Generator": "decoding",
    "RunError": "errors",
    "SourceFile": "data.formats.readers",
    "Stopped": "errors",
    "TrainedModel": "runs.model",
    "Trainer": "training.trainer",
    "Translator": "decoding",
    "UserError": "errors",
    "check": "preparation.prepare",
    "clean": "preparation.clean",
    "compare": "evaluation.compare",
    "diagnose": "doctor.checks",
    "distill": "experiments.distill",
    "evaluate": "evaluation.evaluate",
    "export": "convert.export",
    "import_model": "convert.importing",
    "load_config": "config",
    "load_plugin": "plugins",
    "load_run_config": "runs.resolve",
    "plan": "planning.plan",
    "prepare": "preparation.prepare",
    "register_metric": "metrics.registry",
    "register_objective": "training.objective",
    "register_reader": "data.formats.readers",
    "register_router": "routing.router",
    "report_data": "report.page",
    "resize": "convert.resize",
    "run_sweep": "experiments.sweep",
    "scale": "experiments.scale",
    "score_files": "decoding.files",
    "serve": "serving.server",
    "train": "training.loop",
    "translate_file": "decoding.files",
    "watch": "evaluation.watch",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` is quick and flags can configure JAX before it starts.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
