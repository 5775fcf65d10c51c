"""A run's model as another format needs it: a weight at a time, and its tokens by name."""

from collections.abc import Sequence

import numpy as np

from gshard_moe.config import Config, Direction
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.models import VocabSizes
from gshard_moe.runs import piecewise
from gshard_moe.runs.folder import RunFolder


class StoredModel:
    """The mean of the checkpoints at `steps`."""

    def __init__(self, run: RunFolder, config: Config, steps: Sequence[int]) -> None:
        stored = Vocabulary.load(run.path)
        self.config, self.vocabulary = config, stored.sealed()
        self.sizes = VocabSizes(*stored.sizes)
        self.shapes = piecewise.weight_shapes(config.model, self.sizes)
        self.directions = run.directions()
        self._run, self._steps, self._digest = run, steps, stored.digest

    def read(self, name: str) -> np.ndarray:
        folder, first, *others = self._run.checkpoints, *self._steps
        total = piecewise.read_weight(folder, first, self._digest, name)
        for step in others:
            total += piecewise.read_weight(folder, step, self._digest, name)
        total /= len(self._steps)
        return total

    def tokens(self, side: int) -> list[str]:
        """One for each row of the source's (0) or the target's (1) table."""
        tokenizer = (self.vocabulary.source, self.vocabulary.target)[side]
        rows = self.sizes[side] or self.sizes.source
        return [tokenizer.piece(i) if i < tokenizer.size else f"<unused_{i}>" for i in range(rows)]

    def examples(self) -> list[Direction]:
        """The directions that it was trained on; or else one that it knows."""
        if self.directions:
            return list(self.directions)
        languages = self.vocabulary.target_languages or ("de",)
        target = next((code for code in languages if code in ("de", "deu_Latn")), languages[0])
        return [Direction(self.vocabulary.choose_source(None, ["en"]), target)]
