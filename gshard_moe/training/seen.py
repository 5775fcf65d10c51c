"""How much data a run has trained on. Each checkpoint stores it."""

from typing import NamedTuple, Self

from gshard_moe.runs.folder import RunFolder
from gshard_moe.runs.metrics import read_metrics


class Seen(NamedTuple):
    rows: int = 0  # which is also the position in the data
    tokens: int = 0
    epochs: float = 0.0  # passes over all rows; sampling visits a small direction more often

    @classmethod
    def implied(cls, run: RunFolder, step: int, corpus_rows: int) -> Self:
        """For a checkpoint of the first release, which took its position from the step."""
        first = next(iter(run.history()), None)
        batch_rows = (
            first["config"]["data"]["batch_rows"] if first else run.config().data.batch_rows
        )
        tokens, before = 0.0, 0
        for line in read_metrics(run.path):
            if line["step"] <= step and line.get("tokens_per_second") and line.get("step_seconds"):
                seconds = line["step_seconds"] * (line["step"] - before)
                tokens += line["tokens_per_second"] * seconds
                before = line["step"]
        return cls(step * batch_rows, round(tokens), step * batch_rows / corpus_rows)

    def after(self, rows: int, tokens: int, corpus_rows: int) -> "Seen":
        return Seen(self.rows + rows, self.tokens + tokens, self.epochs + rows / corpus_rows)
