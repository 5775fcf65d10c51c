"""Orbax checkpoints, in `checkpoints/STEP/{weights,optimizer,info,scores.json}`.

Arrays are stored whole under flat names, so they load on any mesh and outlive library classes.
Checkpoint 0 holds weights that came from another run, and has no optimizer state. Those of an
export may be stored at a lower precision, and are read as float32 all the same. With LoRA,
the `weights` of later checkpoints are only the adapters.
"""

import concurrent.futures
import functools
import hashlib
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, get_args

import jax
import numpy as np
from etils import epath

from gshard_moe import migration
from gshard_moe.cluster.processes import is_leader, on_all, on_leader
from gshard_moe.config.run import Precision
from gshard_moe.errors import Damaged, RunError, UserError
from gshard_moe.runs import arrays, ranking, reduced
from gshard_moe.runs.checksums import Part, checksum, checksums
from gshard_moe.sharding.placement import dotted
from gshard_moe.storage import paths, writes

log = logging.getLogger(__name__)

# On a bucket, Orbax writes a checkpoint in place and this file last. On a disk, it renames.
_COMMIT_MARK = "commit_success.txt"
_SCORES = "scores.json"
DECAYS_TO = "decays_to"  # in the progress of a checkpoint within the decay of `wsd`
_PASSING = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED"
)
_LEFTOVER = re.compile(r"\d+(\.removed|\.orbax-checkpoint-tmp.*)?")

Piece = tuple[str, tuple[int, ...], np.ndarray]  # a weight's name, an index, and the values there


class Checkpoints:
    """Reads a folder of checkpoints, and never changes it."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """The complete checkpoints, oldest first."""
        entries = self.folder.iterdir() if self.folder.exists() else ()
        return sorted(
            int(path.name)
            for path in entries
            if path.name.isdecimal()
            and (not paths.is_remote(path) or (path / _COMMIT_MARK).exists())
        )

    def info(self, step: int) -> dict[str, Any]:
        """A checkpoint's vocabulary, checksums and precision. Empty if it is damaged."""
        try:
            info = self._metadata(step)
            found = {key: info[key] for key in ("vocabulary", "checksums")}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}
        if "precision" not in info:
            return found
        is_known = info["precision"] in get_args(Precision)
        return found | {"precision": info["precision"]} if is_known else {}

    def digest(self, step: int) -> str:
        """The digest of the weights. It is the same on every mesh, and in every copy."""
        sums = self.info(step).get("checksums", {}).get("weights")
        return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()

    def precision(self, step: int) -> str:
        return self.info(step).get("precision", "float32")

    def restore_base(self, vocabulary: str, shapes: Any) -> Any:
        """The weights under a run's adapters."""
        try:
            return self._restore(0, vocabulary, {"weights": shapes})["weights"]
        except Damaged as error:
            raise UserError(
                f"{self.folder / '0'} is missing or damaged: {error} Later checkpoints hold only "
                "LoRA's adapters for its weights, so put it back."
            ) from None

    def progress(self, step: int) -> dict[str, Any]:
        """What the trainer noted with it."""
        return self._metadata(step).get("progress", {})

    def decayed(self) -> dict[int, int]:
        """The checkpoints within the decay of `wsd`, each with the step at which that ends."""
        noted = {step: self.progress(step) for step in self.steps() if self.info(step)}
        return {step: own[DECAYS_TO] for step, own in noted.items() if DECAYS_TO in own}

    def scores(self, step: int) -> dict[str, Any]:
        """A checkpoint's dev scores, with what they `measured`. Empty if none can be read."""
        try:
            scores = json.loads((self.folder / str(step) / _SCORES).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        return migration.scores(scores) if ranking.is_readable(scores) else {}

    def select(self, which: str | int) -> list[int]:
        """The steps that `latest`, `best`, `all` or a number stands for."""
        steps = self.steps()
        if not steps:
            raise UserError(f"{self.folder.parent} has no checkpoint yet. Train first.")
        if which in ("latest", "all"):
            return steps if which == "all" else steps[-1:]
        if which == "best":
            return [self._best() or steps[-1]]
        if str(which) not in map(str, steps):
            raise UserError(
                f"No checkpoint at step '{which}'. Choose from: latest, best, all, "
                f"{', '.join(map(str, steps))}."
            )
        return [int(which)]

    def select_one(self, which: str | int) -> int:
        """The step that `latest`, `best` or a number stands for."""
        if which == "all":
            raise UserError("Name one step: latest, best or a number.")
        [step] = self.select(which)
        return step

    def restore(self, step: int, vocabulary: str, **shapes: Any) -> dict[str, Any]:
        """Loads `weights`, and `optimizer` if it is named, each as its tree of `shapes` says."""
        try:
            return self._restore(step, vocabulary, shapes)
        except Damaged as error:
            raise UserError(
                f"{self.folder / str(step)} is damaged: {error} Choose another --step."
            ) from None

    def read_weight(self, step: int, vocabulary: str, name: str) -> np.ndarray:
        """Reads one weight to the host in float32, for a model that need not fit in memory."""
        folder, info = self.folder / str(step), self.info(step)
        if info and info["vocabulary"] != vocabulary:
            raise UserError(f"{folder} was trained with another vocabulary. Put the original back.")

        def read(part: str) -> np.ndarray:
            values = arrays.read_to_host(folder / "weights", part)
            if checksum(values) != info["checksums"]["weights"][part]:
                raise Damaged(part)
            return values

        try:
            return reduced.read_float32(name, info["checksums"]["weights"], read)
        except (MemoryError, PermissionError):
            raise
        except Exception:  # Orbax and TensorStore raise many kinds
            reason = f"{folder} is damaged: {name} cannot be read. Choose another --step."
            raise UserError(reason) from None

    def _metadata(self, step: int) -> dict[str, Any]:
        return arrays.read_info(self.folder / str(step))

    def _scored(self) -> tuple[dict[int, dict[str, Any]], list[int]]:
        """The scores by step, and the steps whose scores cannot be read."""
        steps = [step for step in self.steps() if (self.folder / str(step) / _SCORES).exists()]
        scores = {step: own for step in steps if (own := self.scores(step))}
        return scores, [step for step in steps if step not in scores]

    def _best(self) -> int | None:
        scores, unreadable = self._scored()
        for step in unreadable:
            path = self.folder / str(step) / _SCORES
            log.warning("%s cannot be read, so the best is chosen without step %d.", path, step)
        if not scores:
            log.warning("No checkpoint has a dev score, so the latest stands for the best.")
        return ranking.best_step(scores) if scores else None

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
        weights = shapes["weights"]
        stored = reduced.stored_shapes(weights, info.get("precision", "float32"))
        found = self._read(step, info["checksums"], shapes | {"weights": stored})
        return found | {"weights": reduced.from_stored(found["weights"], weights)}

    def _read(self, step: int, sums: Mapping[str, Any], shapes: dict[str, Any]) -> dict[str, Any]:
        """The arrays as they are stored, once they match their checksums."""
        for item, tree in shapes.items():
            self._check_names(step, sums.get(item, {}), _flatten(tree))
        found = {}

        def read() -> None:
            for item, tree in shapes.items():
                try:
                    found[item] = arrays.read_arrays(self.folder / str(step) / item, _flatten(tree))
                except (jax.errors.JaxRuntimeError, MemoryError, PermissionError):
                    raise  # no fault of the checkpoint
                except Exception as error:  # TensorStore and the file systems raise many kinds
                    if _PASSING.search(f"{error} {error.__cause__}"):
                        raise RunError(f"Cannot read checkpoint {step} now: {error}") from None
                    raise Damaged(f"Its {item} cannot be read: {_cause(error)}.") from None

        on_all(read)
        for item, own in found.items():
            if checksums(own)[0] != sums[item]:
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
    """Saves in the background, and removes no checkpoint until a newer one has been read back.

    It keeps the latest few, the best on each dev set, the last before a decay, the one that
    `protect` names, and 0.

    Orbax's manager would lose two promises: a step is scored after it is saved, which the manager
    cannot record, and a crash while one is deleted must not leave half of it under its name.
    """

    def __init__(
        self, folder: epath.Path, keep: int, on_saved: Callable[[], None] = lambda: None
    ) -> None:
        """The leader calls `on_saved` for each checkpoint that it has read back."""
        super().__init__(folder)
        self._keep, self._on_saved = keep, on_saved
        self._protected: int | None = None
        self._may_prune = False
        self._writer = arrays.Writer()
        self._background = concurrent.futures.ThreadPoolExecutor(1)
        self._tasks: list[concurrent.futures.Future[None]] = []

    def resume(
        self, vocabulary: str, base: Any = None, but: Collection[int] = (), **shapes: Any
    ) -> tuple[int, dict[str, Any]]:
        """The newest sound checkpoint, or step 0 if there are none. Damaged ones are set aside.

        With LoRA, `base` has the shapes of checkpoint 0. The steps in `but` are passed over.
        """
        damaged: dict[int, Damaged] = {}
        step, found, first = 0, {}, {"weights": base or shapes["weights"]}
        for step in sorted({*on_leader(self.steps)} - {*but}, reverse=True):
            try:
                found = self._restore(step, vocabulary, shapes if step else first)
                break
            except Damaged as error:
                damaged[step] = error
        if damaged and not found:
            raise UserError(
                f"No checkpoint in {self.folder} can be loaded. Step {step}: {damaged[step]} "
                "Nothing was changed. To start again, choose another --workdir."
            )
        on_leader(lambda: self._tidy(damaged))
        return step, found

    def save(
        self,
        step: int,
        vocabulary: str,
        progress: Mapping[str, Any] | None = None,
        precision: str = "float32",
        **trees: Any,
    ) -> None:
        """Stores `weights` at `precision`. Returns once the arrays are copied to the host."""
        self.wait()
        trees["weights"] = reduced.to_stored(trees["weights"], precision)
        flat = {item: _flatten(tree) for item, tree in trees.items()}
        sums, parts = {}, {}
        for item, own in flat.items():
            sums[item], parts[item] = checksums(own)
        info = {"step": step, "vocabulary": vocabulary, "checksums": sums}
        info["progress"] = progress or {}
        if precision != "float32":
            info["precision"] = precision
        self._may_prune = False
        self._writer.start(self.folder / str(step), info, flat)
        self._tasks.append(self._background.submit(self._finish, step, parts))

    def add_scores(self, step: int, scores: Mapping[str, Any]) -> None:
        """Adds dev scores after `save`, so that a failure while scoring loses no training."""
        self.wait()
        if is_leader():
            finite = {k: v for k, v in scores.items() if k == "measured" or math.isfinite(v)}
            writes.write_json(self.folder / str(step) / _SCORES, finite)
            self._prune()

    def protect(self, step: int | None) -> None:
        """Keeps `step` however old it gets, in place of the one that was named before."""
        if step != self._protected:
            self._protected = step
            self._tasks.append(self._background.submit(self._prune))

    def set_aside(self, step: int, label: str) -> epath.Path:
        """Keeps a checkpoint under a name that does not count as one."""
        path = self.folder / str(step)
        names = (path.with_name(f"{label}-{step}-{n}") for n in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        if paths.is_remote(path):
            writes.copy_tree(path, aside)
            _remove(path)
        else:
            path.rename(aside)
        return aside

    def raise_failure(self) -> None:
        """Reports a save that has failed, without waiting for one in progress."""
        while self._tasks and self._tasks[0].done():
            self._tasks.pop(0).result()

    def wait(self) -> None:
        concurrent.futures.wait(self._tasks)
        self.raise_failure()

    def close(self) -> None:
        self._background.shutdown()
        self.wait()

    def _finish(self, step: int, parts: Mapping[str, Sequence[Part]]) -> None:
        self._writer.wait()
        on_all(lambda: self._read_back(step, parts), channel="saving")
        self._may_prune = True
        if is_leader():
            self._on_saved()
        self._prune()

    def _read_back(self, step: int, parts: Mapping[str, Sequence[Part]]) -> None:
        """Each process reads its own parts, one at a time."""
        folder = self.folder / str(step)
        try:
            self._metadata(step)
            for item, own in parts.items():
                arrays.require_index(folder / item)
                for name, place, expected in own:
                    if checksum(arrays.read_part(folder / item, name, place)) != expected:
                        raise Damaged(f"{name} differs from what was written")
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise RunError(
                f"{folder} was written, but cannot be read back: {_cause(error)}. No older "
                "checkpoint was removed. Check the disk, and run the same command."
            ) from None

    def _prune(self) -> None:
        if not (self._may_prune and is_leader()):
            return
        scores, unreadable = self._scored()  # one of the latter may be the best
        kept = {0, self._protected, *ranking.best_of_each_set(scores), *unreadable}
        kept.add(max({*self.steps()} - self.decayed().keys(), default=0))
        for step in self.steps()[: -self._keep]:
            if step not in kept and self.info(step):
                _remove(self.folder / str(step))

    def _tidy(self, damaged: Mapping[int, Damaged]) -> None:
        for step, reason in damaged.items():
            aside = self.set_aside(step, "damaged")
            log.warning("Checkpoint %d is damaged. %s It is kept as %s.", step, reason, aside)
        complete = set(map(str, self.steps()))
        for path in self.folder.iterdir() if self.folder.exists() else ():
            if _LEFTOVER.fullmatch(path.name) and path.name not in complete and path.is_dir():
                path.rmtree(missing_ok=True)


def write_in_pieces(
    checkpoints: epath.Path,
    vocabulary: str,
    shapes: Mapping[str, tuple[int, ...]],
    pieces: Iterable[Piece],
    precision: str = "float32",
) -> None:
    """Checkpoint 0 of a model that need not fit in memory.

    The pieces come weight by weight, each in the type that a checkpoint at `precision` has for it.
    """
    folder = checkpoints / "0"
    arrays.write_outline(folder, shapes)

    def fill() -> None:
        sums = dict.fromkeys(shapes, 0)
        for name, own in itertools.groupby(pieces, lambda piece: piece[0]):
            array = None
            for _, index, values in own:
                if array is None:
                    outline = name, shapes[name], values.dtype.name, len(index)
                    array = arrays.new_array(folder / "weights", *outline)
                array[index].write(values).result()
                if not np.array_equal(arrays.read_part(folder / "weights", name, index), values):
                    raise RunError(f"{folder} does not read back as written. Check the disk.")
                sums[name] = (sums[name] + checksum(values)) % 2**32
        info = {"step": 0, "vocabulary": vocabulary, "checksums": {"weights": sums}}
        if precision != "float32":
            info["precision"] = precision
        arrays.write_info(folder, info)
        os.sync()

    on_leader(fill)


def _cause(error: Exception) -> str:
    """An error's message, without the pages of detail that TensorStore adds."""
    return str(error.__cause__ or error).partition(" [source locations")[0][:200].removesuffix(".")


def _remove(path: epath.Path) -> None:
    """First stops it from counting as a checkpoint, so that a crash leaves no half of one."""
    if paths.is_remote(path):
        (path / _COMMIT_MARK).unlink(missing_ok=True)
    else:
        path = path.rename(path.with_name(f"{path.name}.removed"))
    path.rmtree(missing_ok=True)


def _flatten(tree: Any) -> dict[str, Any]:
    return {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _look_up(found: Mapping[str, jax.Array], path: Any, _: Any) -> jax.Array:
    return found[dotted(path)]
