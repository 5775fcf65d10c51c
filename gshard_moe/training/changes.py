"""What differs between this start of a run and its earlier ones, and whether that may be."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from gshard_moe.config import Config, changed_keys
from gshard_moe.errors import UserError
from gshard_moe.runs.folder import RunFolder

log = logging.getLogger(__name__)

Sources = Sequence[Mapping[str, Any]]

_ENDS = {"train.steps", "train.patience"}  # say how far to train, which an ended run has done
_SCORING = ("decode.", "eval.", "data.dev", "data.test")
_PLACES = ("path", "files", "references", "data_dir")


def warn_of_changed_text(run: RunFolder, sources: Sources) -> None:
    history = run.history()
    before = history[-1]["sources"] if history else []
    known = {(old["split"], old["source"]): old for old in before}
    for new in sources:
        old = known.get((new["split"], new["source"]))
        if old and old["digest"] != new["digest"]:
            log.warning(
                "The text of %s, in data.%s, has changed since the last start: %s lines, from %s.",
                *(new["source"], new["split"], f"{new['lines']:,}", f"{old['lines']:,}"),
            )
    if history and history[-1].get("inferred"):  # which knows the sizes of directions alone
        was = sum(run.directions().values())
        now = sum(source["lines"] for source in sources if source["split"] == "train")
        if now != was and history[-1]["command"] == "train" and not history[-1].get("origin"):
            log.warning("The training text now has %s lines, from %s.", f"{now:,}", f"{was:,}")


def refuse_idle_changes(run: RunFolder, config: Config, sources: Sources, ending: str) -> None:
    """For a run that has ended. A script with stages may repeat any earlier start."""
    history = run.history()
    for start in history:
        if not _differences(Config.checked(start["config"]), start["sources"], config, sources):
            return
    changes = _differences(run.config(), history[-1]["sources"] if history else [], config, sources)
    if not changes:
        return
    remedy = "For a new run with these settings, choose another --workdir."
    if all(key.startswith(_SCORING) for key in changes):
        remedy = "To score with these settings, give them to `eval` with --set."
    raise UserError(
        f"A change of {', '.join(changes)} can have no effect. {remedy} As it is, {ending}"
    )


def _differences(old: Config, old_sources: Sources, new: Config, new_sources: Sources) -> list[str]:
    """Text that has only moved is no change."""
    keys = [key for key in changed_keys(old, new) if key not in _ENDS]
    for split in "train", "dev", "test":
        key = f"data.{split}"
        was, now = (
            [s["digest"] for s in own if s["split"] == split] for own in (old_sources, new_sources)
        )
        if key in keys and was == now and _unplaced(old, split) == _unplaced(new, split):
            keys.remove(key)
        elif key not in keys and was != now and old_sources and split == "train":
            keys.append(f"the text of {key}")
    return keys


def _unplaced(config: Config, split: str) -> list[dict[str, Any]]:
    return [source.model_dump(exclude=set(_PLACES)) for source in getattr(config.data, split)]
