"""Which model to train for a given time, from a ladder of short runs."""

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from gshard_moe.cluster.processes import leader_first, on_leader
from gshard_moe.config import Config, changed_keys, to_yaml
from gshard_moe.config.parsing import format_duration, parse_duration
from gshard_moe.config.run import ENDLESS, require_config
from gshard_moe.data.prepared.folder import with_prepared
from gshard_moe.data.tokenizers import imported
from gshard_moe.data.workers import workspace
from gshard_moe.errors import UserError
from gshard_moe.experiments import arms
from gshard_moe.experiments.ladder import (
    Climb,
    Ladder,
    Rung,
    missing_repeat,
    missing_rungs,
    passed_budgets,
    read_points,
)
from gshard_moe.experiments.ladder_results import analyse
from gshard_moe.models import VocabSizes, abstract_model
from gshard_moe.planning.topology import Topology
from gshard_moe.preparation.prepare import check
from gshard_moe.runs.claiming import require_outside_runs
from gshard_moe.runs.record import LADDER, SCALE, Record
from gshard_moe.sharding.mesh import MeshSizes, mesh_sizes
from gshard_moe.storage.objects import Store
from gshard_moe.storage.paths import PathName, as_path
from gshard_moe.storage.writes import write_file, write_json
from gshard_moe.training.callbacks import Callback
from gshard_moe.training.inputs import find_texts, find_vocabulary

_FAMILIES = "sparse", "dense"
_STORED = *_FAMILIES, "budgets", "counts", "target", "text"
_DEFAULT_EXPERTS = 8
_FREE_KEYS = (  # which change neither a rung's speed nor its score
    *("model.num_experts", "train.steps", "train.time", "train.epochs", "train.patience"),
    *("train.eval_every", "train.log_every", "train.checkpoint_every", "train.keep_checkpoints"),
    *("data.test", "data.prepared"),
)


def scale(
    config: Config | None,
    workdir: PathName,
    budgets: Sequence[str] = (),
    target: str | None = None,
    callbacks: Sequence[Callback] = (),
    *,
    num_experts: Collection[int] = (),
    dense: Config | None = None,
    topology: str | None = None,
    mesh: MeshSizes = None,
    scheduler: str | None = None,
    before_run: Callable[[Config], object] | None = None,
) -> dict[str, Any]:
    """Trains a ladder of sizes, and picks one for `target`. Returns what `scale --json` prints.

    `budgets` and `target` are times, such as `25m`. Whatever is not given is as the last call in
    `workdir` had it. The other arguments are as the flags, or as those of `run_sweep`.
    """
    folder, chips = as_path(workdir), Topology.parse(topology) if topology else None
    seconds = _seconds(target, "--target") if target else None
    require_outside_runs(folder)
    if Record.find(folder, shared=True):
        raise UserError(f"{folder} holds one run, not a ladder. Choose another --workdir.")
    stored = on_leader(lambda: _read(folder))
    if config and budgets and not on_leader(lambda: any(folder.glob("*/checkpoints/*"))):
        stored = {}  # nothing has been trained, so the settings may still change
    ladder = _ladder(stored, config, dense, budgets, num_experts)
    _require_same_ladder(ladder, stored, folder)
    seconds = seconds or stored.get("target") or ladder.sparse.train.seconds or ladder.budgets[-1]
    must_train = bool(missing_rungs(ladder, folder) or missing_repeat(ladder, folder))
    text = stored.get("text")
    settings = {"budgets": ladder.budgets, "counts": ladder.counts, "target": seconds}
    settings |= {name: getattr(ladder, name).model_dump(mode="json") for name in _FAMILIES}
    with arms.each_warning_once():
        if must_train or not text:
            vocabulary, text = _prepare(ladder, folder, mesh)
        on_leader(lambda: write_json(folder / LADDER, settings | {"text": text}))
        if must_train:
            watchers = ((), None) if scheduler else (callbacks, before_run)
            with workspace(Store(str(folder)), scheduler) as space:
                Climb(ladder, folder, vocabulary, mesh, *watchers).to_the_end(space)

    result, configs = analyse(ladder, folder, text, seconds, chips)
    for name, own in configs.items():
        entry = result["target"][name]
        place = f".{chips}".replace(":", "-") if chips else ""
        path = folder / f"{name}.{format_duration(seconds)}{place}.yaml"
        heading = f"# From `gshard-moe scale`. Predicted dev loss: {entry['loss']['value']:.3f}\n"
        content = (heading + to_yaml(own, brief=True)).encode()
        on_leader(functools.partial(write_file, path, content))
        entry["config"] = str(path)
    on_leader(lambda: write_json(folder / SCALE, result))
    return result


def _seconds(text: str, flag: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UserError(f"Bad {flag}: {error}.") from None


def _read(folder: epath.Path) -> dict[str, Any]:
    try:
        stored = dict(json.loads((folder / LADDER).read_bytes()))
        return {key: stored[key] for key in _STORED}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError):
        raise UserError(f"{folder / LADDER} is damaged. Remove it, and give --config.") from None


def _ladder(
    stored: Mapping[str, Any],
    config: Config | None,
    dense: Config | None,
    budgets: Sequence[str],
    num_experts: Collection[int],
) -> Ladder:
    if not (stored or (config and budgets)):
        raise UserError("A new ladder needs a --config and --budgets, such as 2m,4m,8m.")
    seconds = sorted({*stored.get("budgets", ()), *(_seconds(x, "--budgets") for x in budgets)})
    if len(seconds) < 2:
        raise UserError("--budgets lists two or more times, as in 2m,4m,8m.")
    config = config or Config.of(stored["sparse"])
    require_config(config)
    config = with_prepared(config, has_vocabulary=False)
    sparse = config if config.model.num_experts > 1 else _with_experts(config)
    own, counts = sparse.model.num_experts, {*num_experts} - {1}
    usual = [n for n in (own // 2, own, 2 * own) if n >= max(sparse.model.routing.top_k, 2)]
    if counts and own not in counts:
        middle = sorted(counts)[len(counts) // 2]
        sparse = sparse.updated(model=sparse.model.updated(num_experts=middle))
    counts = {sparse.model.num_experts, *(counts or stored.get("counts") or usual)}

    if dense:
        dense = _as_rival(with_prepared(dense, has_vocabulary=False), sparse)
    elif stored:
        dense = Config.of(stored["dense"])
    else:
        dense = arms.dense_baseline(sparse)
    return Ladder(sparse, dense, seconds, sorted(counts))


def _with_experts(config: Config) -> Config:
    """A dense config, with experts of the same FLOPs."""
    model = config.model
    sparse = model.updated(
        num_experts=max(_DEFAULT_EXPERTS, 2 * model.routing.top_k),
        expert_hidden=max(model.expert_width // (model.routing.top_k + model.shared_experts), 1),
        moe_every=min(model.moe_every, max(model.encoder_layers, model.decoder_layers)),
    )
    return config.updated(model=sparse)


def _as_rival(dense: Config, sparse: Config) -> Config:
    """`dense`, to be scored in the same way as `sparse`."""
    if dense.model.num_experts > 1:
        raise UserError("--dense names a config without experts. Set its model.num_experts to 1.")
    if not (arms.share_vocabulary(sparse, dense) and dense.data.dev == sparse.data.dev):
        raise UserError("--dense needs the same text and vocabulary, or no losses would compare.")
    train = dense.train.updated(eval_sentences=sparse.train.eval_sentences)
    return dense.updated(train=train, decode=sparse.decode)


def _require_same_ladder(ladder: Ladder, stored: Mapping[str, Any], folder: epath.Path) -> None:
    for name in _FAMILIES if stored else ():
        changes = changed_keys(Config.of(stored[name]), getattr(ladder, name))
        if changed := [key for key in changes if not key.startswith(_FREE_KEYS)]:
            raise UserError(
                f"The ladder in {folder} has other values of {', '.join(changed)}. Keep those, "
                "or choose another --workdir."
            )
    if passed := next(passed_budgets(ladder, folder), None):
        raise UserError(
            f"{folder / passed[0].name} is already past {format_duration(passed[1])}. Add only "
            "longer --budgets, or choose another --workdir."
        )


def _prepare(ladder: Ladder, folder: epath.Path, mesh: MeshSizes) -> tuple[dict[str, str], Any]:
    """Finds all mistakes before any training. Returns the vocabulary, and the text's sizes."""
    first = ladder.arm(Rung(1, ladder.dense.model.width), ladder.budgets[-1]).config
    texts = leader_first(lambda: find_texts(first))
    if not texts.scored:
        raise UserError("A ladder compares dev losses. Set data.dev.")
    for count in ladder.counts:
        mesh_sizes(mesh, jax.device_count(), count)
        model = ladder.sparse.model.updated(num_experts=count)
        abstract_model(model, VocabSizes(1))  # a router may refuse its settings
    record = None
    for rung in {*read_points(ladder, folder), *missing_rungs(ladder, folder)}:
        arm = ladder.arm(rung, ENDLESS)._replace(sources=texts.sources)
        record = Record.find(folder / arm.name, shared=True) or record
        arms.require_comparable(arm, folder)
    vocabulary = find_vocabulary(first, texts.corpus, record, None)
    directions = leader_first(lambda: check(first, vocabulary))["directions"].values()
    lengths = [sum(own[side]["mean_tokens"] for side in ("source", "target")) for own in directions]
    pairs = [own["train"] - own["empty"] - own["too_long"] for own in directions]
    drawn_D = np.multiply(lengths, [own["share"] for own in directions])
    text = {
        "tokens": np.multiply(lengths, pairs).tolist(),
        "shares": (drawn_D / drawn_D.sum()).tolist(),
        "vocabulary": vocabulary.sizes,
    }
    return imported.as_json(vocabulary), text
