"""Sharded mixture-of-experts translation models in JAX. docs/python.md is the guide."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gshard_moe.config import Config, load_config
    from gshard_moe.convert.export import export
    from gshard_moe.convert.resize import resize
    from gshard_moe.decoding import Generator, Translator
    from gshard_moe.errors import RunError, Stopped, UserError
    from gshard_moe.evaluation.checkpoints import evaluate
    from gshard_moe.planning.plan import plan
    from gshard_moe.report.page import write_report
    from gshard_moe.sweep.runner import run_sweep
    from gshard_moe.training.check import check
    from gshard_moe.training.loop import train
    from gshard_moe.training.trainer import Trainer

__all__ = [
    "Config",
    "Generator",
    "RunError",
    "Stopped",
    "Trainer",
    "Translator",
    "UserError",
    "check",
    "evaluate",
    "export",
    "load_config",
    "plan",
    "resize",
    "run_sweep",
    "train",
    "write_report",
]

_MODULES = {
    "Config": "config",
    "Generator": "decoding",
    "RunError": "errors",
    "Stopped": "errors",
    "Trainer": "training.trainer",
    "Translator": "decoding",
    "UserError": "errors",
    "check": "training.check",
    "evaluate": "evaluation.checkpoints",
    "export": "convert.export",
    "load_config": "config",
    "plan": "planning.plan",
    "resize": "convert.resize",
    "run_sweep": "sweep.runner",
    "train": "training.loop",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` is quick and flags can configure JAX before it starts.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
