"""Numbering a run's languages for its router. The numbers index weights, so they never change."""

import logging
from collections.abc import Collection, Iterable

from gshard_moe.config import Config, Direction
from gshard_moe.routing.router import ROUTERS
from gshard_moe.runs.folder import RunFolder

log = logging.getLogger(__name__)


def with_languages_of(config: Config, run: RunFolder) -> Config:
    """Unless `config` lists its own, with the languages of any model that `run` holds."""
    if config.model.routing.languages or not run.started():
        return config
    return _with(config, run.config().model.routing.languages)


def with_languages(config: Config, directions: Collection[Direction]) -> Config:
    """Unless `config` lists its own, with those of `directions`, if its router uses any."""
    routing = config.model.routing
    if config.model.num_experts == 1 or not ROUTERS[routing.router].uses_languages:
        return config
    found = {language for direction in directions for language in direction if language}
    if not routing.languages:
        return _with(config, sorted(found))
    if unlisted := sorted(found - set(routing.languages)):
        log.warning(
            "model.routing.languages lacks %s, which the router sees as unknown.",
            ", ".join(unlisted),
        )
    return config


def _with(config: Config, languages: Iterable[str]) -> Config:
    routing = config.model.routing.updated(languages=tuple(languages))
    return config.updated(model=config.model.updated(routing=routing))
