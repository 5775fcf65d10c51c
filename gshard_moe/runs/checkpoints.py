"""Orbax checkpoints, in `checkpoints/STEP/{weights,optimizer,info,scores.json}`.

Arrays are stored whole under flat names, so they load on any mesh and outlive library classes.
Checkpoint 0 holds weights that came from another run, and has no optimizer state.
"""

import concurrent.futures
import functools
import itertools
import json
import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from gshard_moe.cluster.processes import is_leader, on_all, on_leader
from gshard_moe.errors import Damaged, RunError, UserError
from gshard_moe.runs import files
from gshard_moe.runs.checksums import checksums
from gshard_moe.sharding.placement import dotted

log = logging.getLogger(__name__)

# On a bucket, Orbax writes a checkpoint in place and this file last. On a disk, it renames.
_COMMIT_MARK = "commit_success.txt"
_SCORES = "scores.json"
_PASSING = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED"
)
_LEFTOVER = re.compile(r"\d+(\.removed|\.orbax-checkpoint-tmp.*)?")


def rank(scores: Mapping[str, float | None]) -> tuple[float, float]:
    """Larger is better: dev BLEU decides, and then dev loss. A missing score is the worst."""
    bleu, loss = scores.get("dev_bleu"), scores.get("dev_loss")
    if loss is None or math.isnan(loss):
        loss = math.inf
    return bleu or 0, -loss


class Checkpoints:
    """Reads a folder of checkpoints, and never changes it."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """The complete checkpoints, oldest first."""
        paths = self.folder.iterdir() if self.folder.exists() else ()
        return sorted(
            int(path.name)
            for path in paths
            if path.name.isdecimal()
            and (not files.is_remote(path) or (path / _COMMIT_MARK).exists())
        )

    def info(self, step: int) -> dict[str, Any]:
        """Empty if it is damaged."""
        try:
            info = json.loads((self.folder / str(step) / "info" / "metadata").read_bytes())
            return {key: info[key] for key in ("vocabulary", "checksums")}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}

    def scores(self, step: int) -> dict[str, float]:
        """On the dev set. Empty if the step was not scored."""
        try:
            return json.loads((self.folder / str(step) / _SCORES).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def best(self) -> int | None:
        """The step with the highest dev BLEU, and failing that the lowest dev loss."""
        scores = {step: self.scores(step) for step in self.steps()}
        ranks = {step: rank(own) for step, own in scores.items() if own}
        return max(ranks, key=ranks.__getitem__, default=None)

    def select(self, which: str | int) -> list[int]:
        """The steps that `latest`, `best`, `all` or a number stands for."""
        steps = self.steps()
        if not steps:
            raise UserError(f"{self.folder.parent} has no checkpoint yet. Train first.")
        if which in ("latest", "all"):
            return steps if which == "all" else steps[-1:]
        if which == "best":
            if (best := self.best()) is None:
                log.warning("No checkpoint has a dev score, so the latest stands for the best.")
            return [best or steps[-1]]
        if str(which) not in map(str, steps):
            raise UserError(
                f"No checkpoint at step '{which}'. Choose from: latest, best, all, "
                f"{', '.join(map(str, steps))}."
            )
        return [int(which)]

    def restore(self, step: int, vocabulary: str, **shapes: Any) -> dict[str, Any]:
        """Loads `weights`, `optimizer` or both, each as its tree of `shapes` says."""
        try:
            return self._restore(step, vocabulary, shapes)
        except Damaged as error:
            raise UserError(
                f"{self.folder / str(step)} is damaged: {error} Choose another --step."
            ) from None

    def _restore(self, step: int, vocabulary: str, shapes: dict[str, Any]) -> dict[str, Any]:
        """Raises `Damaged` in all processes if any of them finds damage."""
        info = on_leader(lambda: self.info(step))
        if not info:
            raise Damaged("Its info cannot be read.")
        if info["vocabulary"] != vocabulary:
            raise UserError(
                f"The vocabulary in {self.folder.parent} is not the one that checkpoint {step} "
                "was trained with. Put the original SentencePiece model and vocabulary.json back."
            )
        for item, tree in shapes.items():
            self._check_names(step, info["checksums"].get(item, {}), _flatten(tree))
        found = {}

        def read() -> None:
            # The handler, unlike a Checkpointer, has no barrier for a failed process to miss.
            handler = ocp.StandardCheckpointHandler()
            for item, tree in shapes.items():
                args = ocp.args.StandardRestore(_flatten(tree))
                try:
                    found[item] = handler.restore(self.folder / str(step) / item, args=args)
                except (jax.errors.JaxRuntimeError, MemoryError, PermissionError):
                    raise  # no fault of the checkpoint
                except Exception as error:  # Orbax wraps some causes in a bare Exception
                    if _PASSING.search(f"{error} {error.__cause__}"):
                        raise RunError(f"Cannot read checkpoint {step} now: {error}") from None
                    raise Damaged(f"Its {item} cannot be read: {str(error)[:200]}.") from None

        on_all(read)
        for item, arrays in found.items():
            if checksums(arrays) != info["checksums"][item]:
                raise Damaged(f"Its {item} do not match their checksums.")
        return {
            item: jax.tree.map_with_path(functools.partial(_look_up, found[item]), tree)
            for item, tree in shapes.items()
        }

    def _check_names(self, step: int, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        """Another router may have other weights, which is no damage."""
        if stored and (names := sorted(stored.keys() ^ wanted.keys())):
            owner = "checkpoint" if names[0] in stored else "model"
            raise UserError(
                f"Checkpoint {step} in {self.folder.parent} does not fit this model: only the "
                f"{owner} has {names[0]}. Use the router and the options that it was trained with."
            )


class CheckpointWriter(Checkpoints):
    """Saves in the background, and keeps the latest few checkpoints, the best, and 0.

    Orbax's manager would lose two promises: a step is scored after it is saved, which the manager
    cannot record, and a crash while one is deleted must not leave half of it under its name.
    """

    def __init__(self, folder: epath.Path, keep: int) -> None:
        super().__init__(folder)
        self._keep = keep
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._background = concurrent.futures.ThreadPoolExecutor(1)
        self._saving: concurrent.futures.Future[None] | None = None

    def resume(self, vocabulary: str, **shapes: Any) -> tuple[int, dict[str, Any]]:
        """The newest sound checkpoint, or step 0 if there are none. Damaged ones are set aside."""
        damaged: dict[int, Damaged] = {}
        step, found, first = 0, {}, {"weights": shapes["weights"]}
        for step in reversed(on_leader(self.steps)):
            try:
                found = self._restore(step, vocabulary, shapes if step else first)
                break
            except Damaged as error:
                damaged[step] = error
        if damaged and not found:
            raise UserError(
                f"No checkpoint in {self.folder} can be loaded. Step {step}: {damaged[step]} "
                "Nothing was changed. To start again, move that folder away."
            )
        on_leader(lambda: self._tidy(damaged))
        return step, found

    def save(self, step: int, vocabulary: str, **trees: Any) -> None:
        """Returns once the arrays are copied to the host."""
        self.wait()
        flat = {item: _flatten(tree) for item, tree in trees.items()}
        info = {
            "step": step,
            "vocabulary": vocabulary,
            "checksums": {item: checksums(arrays) for item, arrays in flat.items()},
        }
        args = {item: ocp.args.StandardSave(arrays) for item, arrays in flat.items()}
        args = ocp.args.Composite(info=ocp.args.JsonSave(info), **args)
        self._writer.save(self.folder / str(step), args)
        self._saving = self._background.submit(self._finish)

    def add_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """Apart from `save`, so that a failure while scoring loses no training."""
        self.wait()
        if is_leader():
            finite = {name: value for name, value in scores.items() if math.isfinite(value)}
            files.write_json(self.folder / str(step) / _SCORES, finite)
            self._prune()

    def raise_failure(self) -> None:
        """Reports a save that has failed, without waiting for one in progress."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        self._background.shutdown()
        self.wait()

    def _finish(self) -> None:
        self._writer.wait_until_finished()
        if is_leader():
            self._prune()

    def _prune(self) -> None:
        best = self.best()
        for step in self.steps()[: -self._keep]:
            if step not in (best, 0) and self.info(step):
                _remove(self.folder / str(step))

    def _tidy(self, damaged: Mapping[int, Damaged]) -> None:
        for step, reason in damaged.items():
            path = self.folder / str(step)
            names = (path.with_name(f"damaged-{step}-{n}") for n in itertools.count(1))
            aside = next(name for name in names if not name.exists())
            if files.is_remote(path):
                files.copy_tree(path, aside)
                _remove(path)
            else:
                path.rename(aside)
            log.warning("Checkpoint %d is damaged. %s It is kept as %s.", step, reason, aside)
        complete = set(map(str, self.steps()))
        for path in self.folder.iterdir() if self.folder.exists() else ():
            if _LEFTOVER.fullmatch(path.name) and path.name not in complete and path.is_dir():
                path.rmtree()


def _remove(path: epath.Path) -> None:
    """First stops it from counting as a checkpoint, so that a crash leaves no half of one."""
    if files.is_remote(path):
        (path / _COMMIT_MARK).unlink(missing_ok=True)
    else:
        path = path.rename(path.with_name(f"{path.name}.removed"))
    path.rmtree()


def _flatten(tree: Any) -> dict[str, Any]:
    return {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _look_up(arrays: Mapping[str, jax.Array], path: Any, _: Any) -> jax.Array:
    return arrays[dotted(path)]
