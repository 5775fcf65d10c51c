"""Small frozen configs, one for each package, and the YAML files that hold them."""

from gshard_moe.config.data import DataConfig, Direction, Source, VocabConfig
from gshard_moe.config.loading import load_config, to_yaml
from gshard_moe.config.model import ModelConfig, RoutingConfig
from gshard_moe.config.run import (
    Config,
    DecodeConfig,
    EvalConfig,
    OptimizerConfig,
    TrainConfig,
    changed_keys,
)
from gshard_moe.config.sharding import ShardingConfig

__all__ = [
    "Config",
    "DataConfig",
    "DecodeConfig",
    "Direction",
    "EvalConfig",
    "ModelConfig",
    "OptimizerConfig",
    "RoutingConfig",
    "ShardingConfig",
    "Source",
    "TrainConfig",
    "VocabConfig",
    "changed_keys",
    "load_config",
    "to_yaml",
]
