"""What a fine-tuning run's config takes from its parent, and what it may change."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from gshard_moe.config import Config, DataConfig, OptimizerConfig, VocabConfig
from gshard_moe.config.loading import load_over
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.runs.folder import RunFolder

log = logging.getLogger(__name__)

_GENTLER = 50  # than training from scratch. docs/results.md has the measurement.
_WARMUP_SHARE = 10  # at most one step in so many


def load_for(parent: RunFolder, name: str, overrides: Sequence[str]) -> Config:
    """A config that may hold only with the parent's model, as one for a dense parent may."""
    return load_over({"model": parent.config().model.model_dump()}, name, overrides)


def with_vocab_of(data: DataConfig, old: Config) -> DataConfig:
    return data.updated(vocab=data.vocab.over(old.data.vocab))


def inherited(config: Config, parent: RunFolder) -> Config:
    """For a new run: the parent's model and vocabulary, and a rate that does it no harm."""
    old, own = parent.config(), config.train.optimizer
    gentle = _gentle_rate(parent.history(), old.train.optimizer.learning_rate)
    if "learning_rate" not in own.model_fields_set:
        warmup = min(own.warmup_steps, config.train.steps // _WARMUP_SHARE)
        own = _filled(own, gentle, warmup)
        log.info(
            "Fine-tuning at a learning rate of %g, after %d steps of warm-up. To learn more and "
            "forget more, raise train.optimizer.learning_rate.",
            *(gentle, own.warmup_steps),
        )
    elif own.learning_rate >= old.train.optimizer.learning_rate > gentle:
        log.warning(
            "train.optimizer.learning_rate is %g, as for training from scratch, so the model may "
            "forget what it knew. Without that key it is %g.",
            *(own.learning_rate, gentle),
        )
    return _with(config, old, own)


def resumed(config: Config, run: RunFolder) -> Config:
    """For a fine-tuning run that has begun: as it began, in whatever the user leaves open."""
    old, own = run.config(), config.train.optimizer
    if "learning_rate" not in own.model_fields_set:
        own = _filled(own, old.train.optimizer.learning_rate, old.train.optimizer.warmup_steps)
    return _with(config, old, own)


def wanted_sizes(
    new: VocabConfig, old: VocabConfig, vocabulary: Vocabulary
) -> tuple[int | None, int | None] | None:
    """Those to which the parent's vocabulary should grow, if any. Refuses all other changes."""
    changed = [key for key, value in new if value != getattr(old, key)]
    sizes = dict(zip(("size", "target_size"), vocabulary.sizes, strict=True))
    for key in changed:
        has, wanted = sizes.get(key), getattr(new, key)
        if key in sizes and has and wanted and wanted < has:
            raise UserError(
                f"data.vocab.{key} is {wanted:,}, but the vocabulary has {has:,} ids already. "
                "Fine-tuning can only add pieces, so raise the key or leave it out."
            )
        can_grow = key in sizes and has and wanted
        if not (can_grow or (key == "sample_sentences" and sizes.keys() & changed)):
            raise UserError(
                f"data.vocab.{key} can have no effect, as fine-tuning keeps the vocabulary and can "
                "only add pieces to it. Leave the key out."
            )
    size, target_size = (getattr(new, key) if key in changed else None for key in sizes)
    return (size, target_size) if changed else None


def _filled(own: OptimizerConfig, rate: float, warmup: int) -> OptimizerConfig:
    is_chosen = "warmup_steps" in own.model_fields_set
    return own.updated(learning_rate=rate, warmup_steps=own.warmup_steps if is_chosen else warmup)


def _with(config: Config, old: Config, optimizer: OptimizerConfig) -> Config:
    return config.updated(
        model=config.model.over(old.model),
        data=with_vocab_of(config.data, old),
        train=config.train.updated(optimizer=optimizer),
    )


def _gentle_rate(history: Sequence[Mapping[str, Any]], latest: float) -> float:
    """From the first run in the lineage, so that it does not shrink with each generation."""
    if not history:  # it is broken
        return _gentler(latest)
    if earlier := (history[0].get("origin") or {}).get("history"):
        return _gentle_rate(earlier, latest)
    rate = history[0]["config"]["train"]["optimizer"]["learning_rate"]
    return min(latest, rate if history[0]["command"] == "import" else _gentler(rate))


def _gentler(rate: float) -> float:
    return float(f"{rate / _GENTLER:.3g}")
