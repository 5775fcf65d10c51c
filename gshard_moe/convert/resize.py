"""A trained model with another number of experts."""

import collections
import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from gshard_moe.cluster.processes import leader_first
from gshard_moe.config import Config, DataConfig, Direction, RoutingConfig
from gshard_moe.config.model import StackName
from gshard_moe.config.section import as_list
from gshard_moe.convert import expert_weights
from gshard_moe.convert.expert_weights import Layer
from gshard_moe.convert.export import misfits
from gshard_moe.convert.sub_network import SubNetwork, task_directions
from gshard_moe.data.corpus.discovery import expand, narrowed, training_corpus
from gshard_moe.data.prepared.folder import Prepared, held_out_text
from gshard_moe.errors import UserError, suggest
from gshard_moe.evaluation.expert_load import expert_load
from gshard_moe.layers.noise import hash_key
from gshard_moe.layers.weights import split_weights
from gshard_moe.models import build_model
from gshard_moe.routing.stacks import uses_languages
from gshard_moe.runs.claiming import claiming
from gshard_moe.runs.model import TrainedModel
from gshard_moe.runs.record import Record
from gshard_moe.runs.resolve import with_languages
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.sharding.placement import Placement
from gshard_moe.storage.paths import PathName

log = logging.getLogger(__name__)

_MEASURED_PAIRS = 500  # of each source and direction
_NEW_WITH_EXPERTS = (
    *("model.shared_experts", "model.experts_in", "model.routing.balance", "model.routing.score"),
    *(f"model.routing.{key}" for key in ("by", "encoder_by", "decoder_by", "languages")),
)
_SIDES = {"encoder": "source", "decoder": "target"}


def resize(
    workdir: PathName,
    output: PathName,
    num_experts: int | None = None,
    *,
    keep_langs: Sequence[str] = (),
    step: str | int = "latest",
    mesh: MeshSizes = None,
    overrides: Sequence[str] = (),
) -> None:
    """Writes the model in `workdir` to the new folder `output`, with `num_experts` experts.

    Pruning keeps the experts that the training text of `keep_langs` uses most. Without
    `num_experts`, a model that routes by language keeps exactly those that `keep_langs` use.
    """
    source = Record.open(workdir)
    keep_langs = keep_langs.split(",") if isinstance(keep_langs, str) else keep_langs
    with claiming(output) as target:
        if num_experts is None:
            old, new = _cut_out(source, keep_langs, step, mesh, overrides)
        else:
            old, new = _with_count(source, num_experts, keep_langs, step, mesh, overrides)
        new.write_run(target, "resize", old)


def _with_count(
    source: Record,
    after: int,
    keep_langs: Sequence[str],
    step: str | int,
    mesh: MeshSizes,
    overrides: Sequence[str],
) -> tuple[TrainedModel, TrainedModel]:
    """The old model, and the new one."""
    before, directions = source.config.model.num_experts, source.directions
    free = ["model.num_experts", *(_NEW_WITH_EXPERTS if before == 1 else ())]
    config = source.derived_config([*as_list(overrides), f"model.num_experts={after}"], free)
    _check_counts(before, after, bool(keep_langs))
    _warn_of_lost_formats(source, config)
    if uses_languages(config.model) and not config.model.routing.languages:
        config = with_languages(config, directions)
    if keep_langs:
        kept = _directions_of(keep_langs, expand(config.data.directions, directions))
        config = config.updated(data=leader_first(lambda: _narrowed(config.data, kept)))
    lines = leader_first(lambda: _training_sample(config)) if after < before else {}

    larger = config.model.updated(num_experts=max(before, after))
    old = TrainedModel.load(source, step, Placement.on_devices(larger, config.sharding, mesh).mesh)
    if before > 1 and config.model.routing.router != "top_k":
        log.warning(
            "Experts get new numbers. The router '%s' follows them only if it uses the logits.",
            config.model.routing.router,
        )
    if before == 1 and config.model.routing.router in ("expert_choice", "conditional"):
        log.warning("This router's weights do not sum to 1, so the outputs will change.")
    convert: dict[str, Callable[[Layer, Layer], Layer]]
    if after < before:
        convert = {
            side: functools.partial(expert_weights.pruned, _busiest(side, load_DLE, after))
            for side, load_DLE in expert_load(old, lines).items()
        }
    else:
        convert = dict.fromkeys(_SIDES.values(), _growth(before, after, config.model.routing))

    def converted(weights: Any) -> Any:
        rngs = nnx.Rngs(jax.random.fold_in(hash_key(config.seed), after))
        _, fresh = split_weights(build_model(config.model, old.sizes, rngs))
        stacks = {k: convert[_SIDES[k]] for k in weights if _SIDES.get(k) in convert}
        return weights | {
            k: _each_layer(functools.partial(_resized, f), fresh[k], weights[k])
            for k, f in stacks.items()
        }

    new = TrainedModel(config, old.vocabulary, directions, old.mesh)
    new.convert(old, converted)
    return old, new


def _cut_out(
    source: Record,
    languages: Sequence[str],
    step: str | int,
    mesh: MeshSizes,
    overrides: Sequence[str],
) -> tuple[TrainedModel, TrainedModel]:
    """The old model, and the part of it that these `languages` use."""
    config, trained = source.derived_config(overrides), source.directions
    kept = task_directions(config.model, languages, trained)
    if not languages:
        raise UserError("Give --keep_langs, --num_experts or both.")
    others = [name for name in languages if not any(name in direction for direction in kept)]
    kept = sorted({*kept, *_directions_of(others, trained)})
    old = TrainedModel.load(source, step, mesh, config)
    part = SubNetwork(old, kept)
    model = part.config
    if not uses_languages(model):
        model = model.updated(routing=model.routing.updated(languages=()))
    config = config.updated(model=model, data=leader_first(lambda: _narrowed(config.data, kept)))

    def converted(weights: Any) -> Any:
        def of_stack(stack: StackName) -> Any:
            own = weights[stack]
            return _each_layer(lambda _, x: part.layer(stack, x) if "wg" in x else x, own, own)

        return weights | {stack: of_stack(stack) for stack in old.config.model.expert_stacks}

    new = TrainedModel(config, old.vocabulary, {d: trained[d] for d in kept}, old.mesh)
    new.convert(old, converted)
    return old, new


def _growth(before: int, after: int, routing: RoutingConfig) -> Callable[[Layer, Layer], Layer]:
    if before == 1 and routing.sums_to_one:
        return expert_weights.from_dense
    if before == 1:
        even_score = 1 / after if routing.score == "softmax" else 0.5
        total = routing.top_k * even_score
        return functools.partial(expert_weights.from_dense_with_even_router, total)
    if not routing.sums_to_one or routing.score != "softmax":
        log.warning(
            "This gate's weights depend on the new experts too, so the outputs will change."
        )
    return expert_weights.multiplied


def _warn_of_lost_formats(source: Record, config: Config) -> None:
    vocabulary = source.vocabulary
    earlier = misfits(source.config, vocabulary)
    for name, reason in misfits(config, vocabulary).items():
        if name not in earlier:
            log.warning("The result cannot be exported to %s: %s.", name, reason)


def _check_counts(before: int, after: int, has_languages: bool) -> None:
    if after == before:
        raise UserError(f"The model already has {after} experts. `export` copies its weights.")
    if after == 1:
        raise UserError("Pruning keeps at least 2 experts. Raise --num_experts.")
    if after > before and after % before:
        below = after - after % before
        nearest = [n for n in (below, below + before) if n > before]
        raise UserError(
            f"{before} experts can only grow to a multiple, and {after} is none. "
            f"Take {' or '.join(map(str, nearest))}."
        )
    if after > before and has_languages:
        raise UserError(f"--keep_langs is for pruning, and {after} is more than {before} experts.")


def _directions_of(languages: Sequence[str], trained: Collection[Direction]) -> list[Direction]:
    """Each language's directions with another of `languages`, or else all of its directions."""
    known = {language for direction in trained for language in direction}
    kept = []
    for language in languages:
        if language not in known:
            raise UserError(f"This run has no language '{language}'. {suggest(language, known)}")
        own = [direction for direction in trained if language in direction]
        kept += [direction for direction in own if set(direction) <= set(languages)] or own
    return sorted(set(kept))


def _narrowed(data: DataConfig, directions: Sequence[Direction]) -> DataConfig:
    if data.prepared:  # which passes over a source without text in them
        return data.updated(directions=list(map(str, directions)))
    return narrowed(data, directions)


def _training_sample(config: Config) -> dict[Direction, list[tuple[str, ...]]]:
    """A prepared folder has no training text, so its dev set stands in."""
    lines: dict[Direction, list[tuple[str, ...]]] = collections.defaultdict(list)
    data = config.data
    bitexts = held_out_text(data, "dev", Prepared.open(data).sizes) if data.prepared else ()
    for bitext in bitexts or training_corpus(data):
        lines[bitext.direction] += bitext.sample(min(bitext.size, _MEASURED_PAIRS))
    return lines


def _busiest(side: str, load_DLE: np.ndarray, count: int) -> np.ndarray:
    """Each layer's most loaded experts, with every direction counting the same."""
    share_LE = (load_DLE / load_DLE.sum(-1, keepdims=True)).mean(0)
    kept_LK = np.sort(np.argsort(-share_LE, axis=-1, kind="stable")[:, :count])
    shares = (f"{share:.0%}" for share in np.take_along_axis(share_LE, kept_LK, 1).sum(1))
    log.info("On the %s side, the kept experts had %s of the load", side, ", ".join(shares))
    return kept_LK


def _check_router(wanted: Any, kept: Any) -> None:
    if jax.tree.map(np.shape, wanted) != jax.tree.map(np.shape, kept):
        raise UserError(
            "This router has weights of its own that depend on the number of experts, and "
            "`resize` cannot know how to convert them."
        )


def _resized(convert: Callable[[Layer, Layer], Layer], fresh: Layer, old: Layer) -> Layer:
    if "wg" not in fresh:  # in a stack that stays dense, it may have to match the experts' FLOPs
        return expert_weights.widened(fresh, old)
    layer = convert(fresh, old)
    _check_router(fresh.get("router"), layer.get("router"))
    return layer


def _each_layer(convert: Callable[[Layer, Layer], Layer], fresh: Any, old: Any) -> Any:
    """`old`, with each feed-forward layer converted."""
    if not isinstance(fresh, dict):
        return old
    if "wi" in fresh:
        return convert(fresh, old)
    return {key: _each_layer(convert, fresh[key], old[key]) for key in fresh}
