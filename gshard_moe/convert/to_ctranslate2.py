"""A dense model, of any architecture, as CTranslate2 runs it."""

import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from gshard_moe.config import Config
from gshard_moe.convert import usage
from gshard_moe.convert.families.fairseq_style import LONGEST
from gshard_moe.convert.to_transformers import as_imported
from gshard_moe.convert.weight_names import layer_numbers
from gshard_moe.data.tokenizers.imported import ImportedVocabulary
from gshard_moe.data.tokenizers.vocabulary import INDEX, Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.layers.positions import sinusoids
from gshard_moe.runs.model import TrainedModel

_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "swish": "SWISH",
    "swiglu": "SWISH",
    "geglu": "GELUTanh",
}
_NEVER = -1e4  # added to the logit of a token that must not be written

Weights = dict[str, np.ndarray]


def misfits(config: Config, vocabulary: Vocabulary) -> Iterator[str]:
    if (count := config.model.num_experts) > 1:
        yield f"the format has no experts, and this model has {count}; a dense model fits"
    if config.model.rope_scaling:
        yield "we write no model.rope_scaling to it"
    if config.model.switches.qk_norm and config.model.switches.norm != "rms":
        yield "it runs model.qk_norm only as an RMS norm, and this architecture has another"


def write(model: TrainedModel, folder: Path, precision: str) -> None:
    if not importlib.util.find_spec("ctranslate2"):
        raise UserError("This needs CTranslate2. Install it: pip install 'gshard-moe[ctranslate2]'")
    if precision == "bfloat16" and not importlib.util.find_spec("torch"):
        raise UserError(
            "CTranslate2 needs PyTorch to write bfloat16. Take --precision=int8, or install it: "
            "pip install 'gshard-moe[torch]'"
        )
    import ctranslate2

    vocabulary, targets = model.vocabulary, model.vocabulary.tokens(1)
    is_imported = isinstance(vocabulary, ImportedVocabulary)
    starts = {vocabulary.start(direction.target) for direction in usage.examples(model)}
    start = targets[min(starts)] if len(starts) == 1 else None  # or else the user gives it
    if has_encoder := bool(model.config.model.encoder_layers):
        spec = ctranslate2.specs.TransformerSpec(_stack(model, "encoder"), _stack(model, "decoder"))
        spec.register_source_vocabulary(model.vocabulary.tokens(0))
        spec.register_target_vocabulary(targets)
        spec.config.decoder_start_token = start
        spec.config.add_source_eos = not is_imported  # their tokenizers add it
    else:
        spec = ctranslate2.specs.TransformerDecoderModelSpec(_stack(model, "decoder"))
        spec.register_vocabulary(targets)
    spec.config.eos_token = spec.config.bos_token = targets[vocabulary.ends[1]]
    spec.config.layer_norm_epsilon = model.config.model.switches.norm_epsilon
    spec.validate()
    spec.optimize(quantization=precision)
    spec.save(str(folder))
    (ctranslate2.Translator if has_encoder else ctranslate2.Generator)(str(folder))  # reads it back

    for name, content in _companions(model, with_start=start is None or not has_encoder).items():
        (folder / name).write_bytes(content)


def _companions(model: TrainedModel, with_start: bool) -> dict[str, bytes]:
    """The tokenizer's files, and the README."""
    vocabulary, has_encoder = model.vocabulary, bool(model.config.model.encoder_layers)
    if not has_encoder and (vocabulary.is_joined or isinstance(vocabulary, ImportedVocabulary)):
        readme = usage.prompted_readme(model, "CTranslate2", usage.CTRANSLATE2_PROMPTED)
        return {**as_imported(model).tokenizer.for_export(), "README.md": readme.encode()}
    if isinstance(vocabulary, ImportedVocabulary):
        files, program = vocabulary.tokenizer.for_export(), usage.CTRANSLATE2_IMPORTED
    else:
        files = {name: content for name, content in vocabulary.files().items() if name != INDEX}
        program = usage.CTRANSLATE2 if has_encoder else usage.CTRANSLATE2_GENERATOR
    readme = usage.readme(model, "CTranslate2", program, with_start, TARGET_MODEL=[*files][-1])
    return {**files, "README.md": readme.encode()}


def _stack(model: TrainedModel, stack: str) -> Any:
    from ctranslate2 import specs

    config, switches = model.config.model, model.config.model.switches
    is_relative = switches.positions == "relative"
    make: Any = specs.TransformerEncoderSpec
    if stack == "decoder":
        has_encoder = bool(config.encoder_layers)
        make = functools.partial(specs.TransformerDecoderSpec, with_encoder_attention=has_encoder)
    spec = make(
        getattr(config, f"{stack}_layers"),
        config.heads,
        head_dim=config.attention.head_size,
        pre_norm=switches.norm_first,
        rms_norm=switches.norm == "rms",
        activation=getattr(specs.Activation, _ACTIVATIONS[config.activation]),
        ffn_glu=config.is_gated,
        relative_attention_bias=is_relative,
        num_heads_kv=config.attention.kv_heads,
        rotary_dim=0 if switches.positions == "rotary" else None,  # 0 stands for a whole head
        rotary_interleave=False,
        rotary_base=config.rope_base,
        qk_norm=switches.qk_norm,
    )
    whole, layers = _weights(model, stack)
    _set_tables(spec, model, stack)
    if switches.norm_first:
        _set_norm(spec, whole, "norm")
    if switches.positions == "sinusoidal":
        position_L = jnp.arange(max(LONGEST, 3 * model.config.data.row_length))
        encodings = sinusoids(switches.sinusoids, position_L, config.width)
        spec.position_encodings.encodings = np.asarray(encodings)
    for layer, weights in zip(spec.layer, layers, strict=True):
        _set_layer(layer, weights, switches.scales_scores)
        if is_relative:
            attention = layer.self_attention
            attention.relative_attention_bias = whole["positions.table"]
            attention.relative_attention_max_distance = np.int32(config.position_distance)
    return spec


def _weights(model: TrainedModel, stack: str) -> tuple[Weights, list[Weights]]:
    """The stack's own, and each layer's."""
    config = model.config.model
    whole: Weights = {}
    layers: list[Weights] = [{} for _ in range(getattr(config, f"{stack}_layers"))]
    for name in model.shapes:
        if name.startswith(f"{stack}.repeats."):
            stacked = model.read(name)
            _, numbers, key = layer_numbers(config, name, len(stacked))
            for number, weight in zip(numbers, stacked, strict=True):
                layers[number][key] = weight
        elif name.startswith(f"{stack}."):
            whole[name.removeprefix(f"{stack}.")] = model.read(name)
    return whole, layers


def _set_tables(spec: Any, model: TrainedModel, stack: str) -> None:
    config, (source_rows, target_rows) = model.config.model, model.sizes
    scaled = config.switches.scaled if config.scale_embeddings else None
    spec.scale_embeddings = scaled == "input"
    if stack == "encoder":
        name = "source_embedding.table" if target_rows else "embedding.table"
        spec.embeddings[0].weight = model.read(name)[:source_rows]
        return
    rows = target_rows or source_rows
    spec.embeddings.weight = spec.projection.weight = model.read("embedding.table")[:rows]
    if not config.tie_output:
        spec.projection.weight = model.read("embedding.output")[:rows]
    if scaled == "output":
        spec.scale_outputs = np.float32(config.width**-0.5)
    writable_V = model.vocabulary.writable()
    bias_V = np.where(np.pad(writable_V, (0, rows - len(writable_V))), 0, _NEVER)
    if config.switches.output_bias:
        bias_V += model.read("embedding.bias")[:rows]
    spec.projection.bias = bias_V.astype(np.float32)


def _set_layer(layer: Any, weights: Weights, scales_scores: bool) -> None:
    attentions = [(layer.self_attention, "attention", ["qkv", "o"])]
    if "cross.wq" in weights:
        attentions.append((layer.attention, "cross", ["q", "kv", "o"]))
    for spec, name, joined in attentions:
        _set_norm(spec, weights, f"{name}_norm")
        for linear, letters in zip(spec.linear, joined, strict=True):
            _set_linear(linear, weights, name, letters)
        if f"{name}.query_norm.scale" in weights:
            spec.q_norm.gamma = weights[f"{name}.query_norm.scale"]
            spec.k_norm.gamma = weights[f"{name}.key_norm.scale"]
        elif hasattr(spec, "q_norm"):  # which only self-attention has here
            del spec.q_norm, spec.k_norm
        if not scales_scores:
            spec.queries_scale = 1.0
    _set_norm(layer.ffn, weights, "feed_forward_norm")
    _set_linear(layer.ffn.linear_0, weights, "feed_forward", "i")
    _set_linear(layer.ffn.linear_1, weights, "feed_forward", "o")
    if "feed_forward.wv" in weights:
        _set_linear(layer.ffn.linear_0_noact, weights, "feed_forward", "v")


def _set_linear(spec: Any, weights: Weights, name: str, letters: str) -> None:
    """Fills a linear layer with the weights that `letters` name, side by side."""
    spec.weight = np.ascontiguousarray(np.hstack([weights[f"{name}.w{x}"] for x in letters]).T)
    if f"{name}.b{letters[0]}" in weights:
        spec.bias = np.hstack([weights[f"{name}.b{x}"] for x in letters])


def _set_norm(owner: Any, weights: Weights, name: str) -> None:
    owner.layer_norm.gamma = weights[f"{name}.scale"]
    if f"{name}.shift" in weights:
        owner.layer_norm.beta = weights[f"{name}.shift"]
