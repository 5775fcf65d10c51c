"""Orbax checkpoints, in `checkpoints/STEP/{weights,optimizer,info}`.

Arrays are stored whole under flat names, so they load on any mesh and outlive library classes.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from gshard_moe.errors import UserError

log = logging.getLogger(__name__)


class Checkpoints:
    """Reads a folder of checkpoints, and never changes it."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """The complete checkpoints, oldest first."""
        paths = self.folder.iterdir() if self.folder.exists() else ()
        numbered = (path for path in paths if path.name.isdecimal())
        return sorted(int(p.name) for p in numbered if ocp.utils.is_checkpoint_finalized(p))

    def info(self, step: int) -> dict[str, Any]:
        return json.loads((self.folder / str(step) / "info" / "metadata").read_bytes())

    def best(self) -> int | None:
        """The step with the highest dev BLEU; ties go to the lower dev loss."""
        scores = {step: self.info(step)["scores"] for step in self.steps()}
        ranks = {step: (s["dev_bleu"], -s["dev_loss"]) for step, s in scores.items() if s}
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
        if self.info(step)["vocabulary"] != vocabulary:
            raise UserError(
                f"The vocabulary in {self.folder.parent} is not the one that checkpoint {step} "
                "was trained with. Put the original SentencePiece model and vocabulary.json back."
            )
        flat = {item: _flatten(tree) for item, tree in shapes.items()}
        args = {item: ocp.args.StandardRestore(arrays) for item, arrays in flat.items()}
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
            found = reader.restore(self.folder / str(step), ocp.args.Composite(**args))
        return {
            item: jax.tree.structure(tree).unflatten([found[item][name] for name in flat[item]])
            for item, tree in shapes.items()
        }


class CheckpointWriter(Checkpoints):
    """Saves in the background, and keeps the latest few checkpoints and the best."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        super().__init__(folder)
        self._keep = keep
        self._writer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(),
            async_options=ocp.AsyncOptions(post_finalization_callback=self._prune),
        )

    def save(self, step: int, vocabulary: str, scores: Mapping[str, float], **trees: Any) -> None:
        """Returns once the arrays are copied to the host."""
        args = {item: ocp.args.StandardSave(_flatten(tree)) for item, tree in trees.items()}
        info = ocp.args.JsonSave({"step": step, "vocabulary": vocabulary, "scores": dict(scores)})
        self._writer.save(self.folder / str(step), ocp.args.Composite(info=info, **args))

    def close(self) -> None:
        """Waits for the save in progress."""
        self._writer.close()

    def _prune(self) -> None:
        best = self.best()
        for step in self.steps()[: -self._keep]:
            if step != best:
                (self.folder / str(step)).rmtree()


def _flatten(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
