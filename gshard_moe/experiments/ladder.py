"""A ladder of widths, dense and with experts, each trained for a few budgets of time.

Each width is one run with the schedule `wsd`. It is extended from one budget to the next, so only
the decays are trained twice. The best run is then repeated with the config's own schedule.
"""

import contextlib
import datetime
import functools
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from gshard_moe.cluster.processes import on_leader
from gshard_moe.config import Config, ModelConfig
from gshard_moe.config.parsing import format_duration
from gshard_moe.config.run import ENDLESS
from gshard_moe.data.tokenizers import imported
from gshard_moe.data.workers import Workspace
from gshard_moe.decoding import Translator
from gshard_moe.errors import TooLarge, UserError
from gshard_moe.experiments.arms import Arm, train_arm
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import Record, seconds_between
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.writes import write_json
from gshard_moe.training.callbacks import Callback
from gshard_moe.training.divergence import Diverged
from gshard_moe.training.inputs import find_texts
from gshard_moe.training.trainer import Trainer

log = logging.getLogger(__name__)

_POINTS = "points.json"
_WIDTH_UNIT = 8
_MOST_LEVELS = 6  # above or below the config's width, which is a factor of 8

_device = threading.Lock()  # a worker with several threads would spoil the times

Point = dict[str, Any]  # what a rung has reached at one budget


class Rung(NamedTuple):
    experts: int
    width: int

    @property
    def name(self) -> str:
        return f"{f'e{self.experts}' if self.experts > 1 else 'dense'}-w{self.width}"


class Ladder(NamedTuple):
    sparse: Config
    dense: Config
    budgets: Sequence[float]  # in seconds, rising
    counts: Sequence[int]  # of experts, rising. Only that of `sparse` is trained at all widths

    @property
    def own_schedule(self) -> str:
        return self.sparse.train.optimizer.schedule

    @property
    def repeat_key(self) -> str:
        """Of the loss in the point that was repeated. It is None if the repeat diverged."""
        return f"{self.own_schedule}_loss"

    def family(self, experts: int) -> Config:
        return self.sparse if experts > 1 else self.dense

    def widths(self, experts: int, levels: int = _MOST_LEVELS) -> list[int]:
        """The config's width times 1, 1.5, 2, 3 and so on, and their like below it."""
        own = self.family(experts).model.width
        factors = (2 ** (n // 2) * (1 + n % 2 / 2) for n in range(-_MOST_LEVELS, levels + 1) if n)
        return sorted({own, *(_rounded(own * factor) for factor in factors)})

    def config(self, rung: Rung, seconds: float) -> Config:
        """The family's, at the rung's size and for that long."""
        config = self.family(rung.experts)
        model = at_width(config.model, rung.width).updated(num_experts=rung.experts)
        values = {
            "train.time": format_duration(seconds),
            "train.epochs": None,
            "train.optimizer.schedule": "wsd",
            "train.optimizer.base_width": config.train.optimizer.base_width or config.model.width,
        }
        return config.updated(model=model).with_values(values)

    def arm(self, rung: Rung, seconds: float) -> Arm:
        """It is validated only at its end."""
        values = {"train.eval_every": ENDLESS, "train.patience": None}
        return Arm(rung.name, rung.name, self.config(rung, seconds).with_values(values))

    def repeat(self, rung: Rung, steps: int) -> Arm:
        """It reads the same batches as the rung did in the longest budget."""
        name = f"{rung.name}-{self.own_schedule}-{steps}"
        values = {
            "train.time": None,
            "train.steps": steps,
            "train.eval_every": steps,
            "train.optimizer.schedule": self.own_schedule,
        }
        return Arm(name, name, self.arm(rung, self.budgets[-1]).config.with_values(values))

    def schedule_ratio(self, points: Sequence[Point]) -> float:
        """The dev loss with the config's own schedule, over that with `wsd`."""
        last = (point for point in points if point["budget"] == self.budgets[-1])
        best = min(last, key=_loss)
        return (best.get(self.repeat_key) or best["dev_loss"]) / best["dev_loss"]

    def seconds(self, rung: Rung, points: Sequence[Point]) -> float:
        """Of the training that a rung with these `points` still needs."""
        steady = 1 - self.family(rung.experts).train.optimizer.decay_share
        done = [point["budget"] for point in points]
        befores = [0, *self.budgets]
        pairs = zip(befores, self.budgets, strict=False)
        return sum(budget - steady * before for before, budget in pairs if budget not in done)

    def rungs(self, points: Mapping[Rung, Sequence[Point]]) -> list[Rung]:
        """All that are called for by the `points` so far."""
        main = self.sparse.model.num_experts
        dense, sparse = self._around_best(1, points), self._around_best(main, points)
        if not all(self.is_complete(points.get(rung, ())) for rung in sparse):
            return [*dense, *sparse]
        best = min(sparse, key=lambda rung: _loss(points[rung][-1]))
        return [*dense, *sparse, *(Rung(n, best.width) for n in self.counts if n != main)]

    def is_complete(self, points: Sequence[Point]) -> bool:
        return [point["budget"] for point in points] == list(self.budgets)

    def _around_best(self, experts: int, points: Mapping[Rung, Sequence[Point]]) -> list[Rung]:
        """Three widths, and one more wherever the best for a budget is at an end of them."""
        column = [Rung(experts, width) for width in self.widths(experts)]
        centre = column.index(Rung(experts, self.family(experts).model.width))
        low, high = centre - 1, centre + 1
        while True:
            rungs = column[max(low, 0) : high + 1]
            if not all(self.is_complete(points.get(rung, ())) for rung in rungs):
                return rungs
            best = {
                column.index(min(rungs, key=lambda rung: _loss(points[rung][i])))
                for i in range(len(self.budgets))
            }
            if low not in best and high not in best:
                return rungs
            low, high = low - (low in best), high + (high in best)


def _loss(point: Point) -> float:
    return float(point.get("dev_loss", math.inf))


def at_width(model: ModelConfig, width: int) -> ModelConfig:
    """The same shape: hidden widths grow in step, and heads keep their size as nearly as can be."""
    if width == model.width:
        return model
    growth, sizes = width / model.width, model.attention
    inner = _rounded(sizes.width * growth)
    counts = [n for n in range(1, inner) if inner % (2 * n) == 0]  # rotations need an even size
    heads = min(counts, key=lambda n: abs(math.log(inner / n / sizes.head_size)))
    return model.updated(
        width=width,
        hidden=_rounded(model.hidden * growth),
        expert_hidden=model.expert_hidden and _rounded(model.expert_hidden * growth),
        heads=heads,
        head_size=model.head_size and inner // heads,
        kv_heads=model.kv_heads and heads // math.gcd(heads, sizes.heads // sizes.kv_heads),
    )


def _rounded(size: float) -> int:
    return max(round(size / _WIDTH_UNIT), 1) * _WIDTH_UNIT


def read_points(ladder: Ladder, folder: epath.Path) -> dict[Rung, list[Point]]:
    """Those of each rung that has any, by rising budget."""

    def read() -> list[list[Point]]:
        return [_read(path.parent) for path in sorted(folder.glob(f"*/{_POINTS}"))]

    return {
        Rung(own[0]["experts"], own[0]["width"]): [x for x in own if x["budget"] in ladder.budgets]
        for own in on_leader(read)
    }


def missing_rungs(ladder: Ladder, folder: epath.Path) -> list[Rung]:
    points = read_points(ladder, folder)
    return [rung for rung in ladder.rungs(points) if not ladder.is_complete(points.get(rung, ()))]


def missing_repeat(ladder: Ladder, folder: epath.Path) -> Rung | None:
    """The best rung of a finished ladder, if it has yet to be repeated."""
    points = sorted(read_points(ladder, folder).items())
    last = {rung: own[-1] for rung, own in points if ladder.is_complete(own)}
    best = min(last, key=lambda rung: _loss(last[rung]))
    is_done = ladder.own_schedule == "wsd" or {ladder.repeat_key, "failure"} & set(last[best])
    return None if is_done else best


class Climb(NamedTuple):
    """Trains rungs. All of it can be sent to a worker."""

    ladder: Ladder
    folder: epath.Path
    vocabulary: dict[str, str]  # its files
    mesh: MeshSizes
    callbacks: Sequence[Callback]
    before_run: Callable[[Config], object] | None

    def to_the_end(self, space: Workspace) -> None:
        self._announce()
        while rungs := missing_rungs(self.ladder, self.folder):
            for rung in space.map(self._train, rungs, is_heavy=False):
                log.info("Ladder: %s is done", rung.name)
        if best := missing_repeat(self.ladder, self.folder):
            list(space.map(self._repeat, [best], is_heavy=False))

    def _announce(self) -> None:
        ladder, points = self.ladder, read_points(self.ladder, self.folder)
        rungs = missing_rungs(ladder, self.folder)
        seconds = [ladder.seconds(rung, points.get(rung, ())) for rung in rungs]
        further = ladder.seconds(Rung(ladder.counts[0], 0), ())
        unplaced = set(ladder.counts) - {rung.experts for rung in ladder.rungs(points)}
        seconds += [further] * len(unplaced)
        seconds += [] if ladder.own_schedule == "wsd" else [ladder.budgets[-1]]
        log.info(
            "The ladder will take %s of training steps, for %d runs. If it has to be widened, "
            "each further run takes %s. Compiling and validating come on top.",
            *(_clock(sum(seconds)), len(seconds), _clock(further)),
        )

    def _train(self, rung: Rung) -> Rung:
        path = self.folder / rung.name
        with _device:
            for budget in self.ladder.budgets:
                points = on_leader(functools.partial(_read, path))
                if budget in (point["budget"] for point in points):
                    continue
                try:
                    found = {budget: self._run(self.ladder.arm(rung, budget))}
                except (Diverged, TooLarge) as error:
                    model = self.ladder.family(rung.experts).model
                    if rung == (model.num_experts, model.width):  # the user's own size
                        raise
                    why = "It diverged." if isinstance(error, Diverged) else "It lacks memory."
                    log.warning("%s: %s The ladder goes on without it.", path, why)
                    found = {x: {"failure": why} for x in self.ladder.budgets if x >= budget}
                points += [{**rung._asdict(), "budget": x, **own} for x, own in found.items()]
                on_leader(functools.partial(write_json, path / _POINTS, points))
        return rung

    def _repeat(self, rung: Rung) -> None:
        ladder, path = self.ladder, self.folder / rung.name
        points = on_leader(lambda: _read(path))
        [point] = (own for own in points if own["budget"] == ladder.budgets[-1])
        point[ladder.repeat_key] = None
        with _device, contextlib.suppress(Diverged):
            point[ladder.repeat_key] = _loss(self._run(ladder.repeat(rung, point["steps"])))
        on_leader(lambda: write_json(path / _POINTS, points))

    def _run(self, arm: Arm) -> Point:
        path, vocabulary = self.folder / arm.name, imported.from_json(self.vocabulary)
        log.info("Ladder: %s for %s", path, arm.config.train.length)
        if self.before_run:
            self.before_run(arm.config)
        step = train_arm(arm, self.folder, self.mesh, vocabulary, self.callbacks)
        return self._measure(path, step)

    def _measure(self, path: epath.Path, step: int) -> Point:
        record = Record.open(path, shared=True)
        lines, scores = on_leader(lambda: (record.metrics(), record.checkpoints.scores(step)))
        if not scores:  # as it was killed while validating
            with Trainer(record.config, path, mesh=self.mesh) as trainer:
                scores = trainer.validate()
        is_last = record.config.train.seconds == self.ladder.budgets[-1]
        return {
            "steps": step,
            "seconds": sum(seconds_between(lines)),
            "tokens": round(lines[-1]["tokens_seen"]),
            "dev_loss": scores["dev_loss"],
            "dev_bleu": scores.get("dev_bleu"),
            "devices": "{count} x {kind}".format(**record.history()[-1]["devices"]),
            "decoding_speed": self._decoding_speed(record) if is_last else None,
        }

    def _decoding_speed(self, record: Record) -> float | None:
        """In characters written a second, as a weak model's translations have the wrong length."""
        if not record.config.translates:
            return None
        dev = find_texts(record.config).scored["dev"]
        translator = Translator(TrainedModel.load(record.path, mesh=self.mesh))
        dev.translate(translator)  # which compiles
        start, translations = time.perf_counter(), dev.translate(translator)
        seconds = time.perf_counter() - start
        characters = sum(len(text) + 1 for own in translations.values() for text in own)
        return on_leader(lambda: characters / seconds)


def passed_budgets(ladder: Ladder, folder: epath.Path) -> Iterator[tuple[Rung, float]]:
    """The budgets that a run has gone beyond without a point, and cannot return to."""
    for rung, points in read_points(ladder, folder).items():
        record, known = Record.find(folder / rung.name, shared=True), {x["budget"] for x in points}
        reached = (record and record.config.train.seconds) or 0
        yield from ((rung, x) for x in ladder.budgets if x < reached and x not in known)


def _read(path: epath.Path) -> list[Point]:
    try:
        return list(json.loads((path / _POINTS).read_bytes()))
    except FileNotFoundError:
        return []
    except (ValueError, TypeError):
        raise UserError(f"{path / _POINTS} is damaged. Remove {path}, to train it again.") from None


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
