"""A folder that `AutoTokenizer` loads, and `AutoModelForSeq2SeqLM` or `AutoModelForCausalLM`."""

import dataclasses
import itertools
import logging
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

from gshard_moe.config import Config
from gshard_moe.convert import search, usage
from gshard_moe.convert.families import WITH_ENCODER, family_of
from gshard_moe.convert.families.family import Names, Tree
from gshard_moe.convert.tensors import SAFETENSORS
from gshard_moe.convert.weight_names import Link, links
from gshard_moe.data.tokenizers.imported import Ids, ImportedVocabulary
from gshard_moe.data.tokenizers.prompts import CONFIG_KEY, TEMPLATE_KEY, Prompts
from gshard_moe.data.tokenizers.to_json import json_files
from gshard_moe.data.tokenizers.tokenizer_files import LLAMA_PIECES, TokenizerFiles
from gshard_moe.data.tokenizers.vocabulary import LANGUAGE_MARK, Vocabulary
from gshard_moe.errors import RunError, UserError
from gshard_moe.runs.model import TrainedModel
from gshard_moe.storage.paths import as_path
from gshard_moe.storage.writes import write_json

log = logging.getLogger(__name__)

SHARD_BYTES = 2**30

_DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}
_PAD = 1  # M2M's positions need this id. In our vocabularies it is the byte 0, which no text has.


def misfits(config: Config, vocabulary: Vocabulary) -> Iterator[str]:
    """Why Transformers cannot hold this model, if it cannot."""
    model = config.model
    if not (family := family_of(model)):
        yield (
            f"it has no model with the architecture {model.architecture}; one that was imported, "
            f"or trained with model.architecture={' or '.join(WITH_ENCODER)}, fits"
        )
        return
    yield from family.misfits(model)
    if not model.encoder_layers:
        return
    if model.expert_width != model.hidden:
        yield "all its feed-forward layers have one width, so it needs model.expert_hidden=null"
    if isinstance(vocabulary, ImportedVocabulary):
        return
    if vocabulary.sizes[1]:
        yield "a tokenizer.json serves both sides, so it needs data.vocab.target_size=null"
    if _PAD not in {*vocabulary.source.textless(), *vocabulary.source.byte_ids()}:
        yield f"it needs id {_PAD} for padding, and data.vocab.model has text there"


def write(model: TrainedModel, folder: Path, precision: str) -> None:
    if precision not in _DTYPES:
        raise UserError(
            f"Transformers has no plain format for {precision} weights. Take --precision=bfloat16, "
            "or another --format."
        )
    config, vocabulary = model.config.model, as_imported(model)
    family, ids = family_of(config), vocabulary.ids
    assert family
    tokens: Tree = {
        "decoder_start_token_id" if config.encoder_layers else "bos_token_id": ids.start,
        "eos_token_id": [ids.end, *ids.other_ends] if ids.other_ends else ids.end,
        "pad_token_id": ids.pad,
    }
    settings: Tree = family.write(config) | tokens | _vocabulary_settings(model, vocabulary)
    settings["dtype"] = precision
    if not config.encoder_layers:
        longest = max(settings["max_position_embeddings"], 2 * model.config.data.row_length)
        settings["max_position_embeddings"] = longest
    decode = model.config.decode
    decoding = search.for_transformers(decode, ids.end, vocabulary.forbidden(decode))
    if not config.encoder_layers:  # whose prompt would count
        decoding["max_new_tokens"] = decoding.pop("max_length") - 1
    banned = {"bad_words_ids": [[i] for i in ids.banned]} if ids.banned else {}
    write_json(as_path(folder / "config.json"), settings)
    write_json(as_path(folder / "generation_config.json"), tokens | decoding | banned)
    for name, content in vocabulary.tokenizer.for_export().items():
        (folder / name).write_bytes(content)
    if settings["model_type"] == "nllb-moe":
        log.warning("Transformers 5.27 runs NLLB-MoE's experts wrongly. See docs/public_models.md.")
    names = family.names(settings["model_type"], config)
    tensors = _tensors(model, names, settings["tie_word_embeddings"])
    dtype = _DTYPES[precision]
    _write_shards(folder, ((name, x.astype(dtype, copy=False)) for name, x in tensors))
    if config.encoder_layers:
        readme = usage.readme(model, "Transformers", usage.TRANSFORMERS, with_start=True)
    else:
        readme = usage.prompted_readme(model, "Transformers", usage.TRANSFORMERS_PROMPTED)
    (folder / "README.md").write_text(readme, "utf-8")


def as_imported(model: TrainedModel) -> ImportedVocabulary:
    """One of our own vocabularies in the public models' terms."""
    own = model.vocabulary
    if isinstance(own, ImportedVocabulary):
        return own
    [pieces], languages, end = own.models(), own.target_languages, own.ends[1]
    has_encoder = bool(model.config.model.encoder_layers)
    pad = _PAD if has_encoder else end
    files = json_files(pieces, own.tokens(0), pieces.textless(), end, pad, adds_end=has_encoder)
    sources = sorted({direction.source for direction in model.directions})
    untagged = languages[0] if len(languages) == 1 else None
    prompts = Prompts("tag", LANGUAGE_MARK, sources, languages, untagged, tag_starts=True)
    if not has_encoder:
        files[LLAMA_PIECES] = pieces.model
        prompts = dataclasses.replace(
            prompts, style="template", sources=list(filter(None, sources))
        )
    banned = np.flatnonzero(~own.writable()).tolist()
    ids = Ids(pieces.size, None, own.start(languages[0]), end, pad, banned)
    return ImportedVocabulary.of(TokenizerFiles(files), prompts, ids)


def _vocabulary_settings(model: TrainedModel, vocabulary: ImportedVocabulary) -> Tree:
    prompts, (rows, target_rows) = vocabulary.prompts, model.sizes
    settings: Tree = {"vocab_size": rows, CONFIG_KEY: dataclasses.asdict(prompts)}
    if model.config.model.architecture == "marian":
        settings["decoder_vocab_size"] = target_rows or rows
        settings["share_encoder_decoder_embeddings"] = not target_rows
        settings["forced_eos_token_id"] = vocabulary.ids.end
    if prompts.style == "template":
        settings[TEMPLATE_KEY] = model.config.data.prompt
    if prompts.style == "sentence":
        settings["task_specific_params"] = {
            f"translation_{d.source}_to_{d.target}": {"prefix": prompts.source_prefix(d)}
            for d in model.directions
        }
    return settings


def _tensors(model: TrainedModel, names: Names, is_tied: bool) -> Iterator[tuple[str, np.ndarray]]:
    """Each of their tensors, with its name. `is_tied` is what Transformers is told."""
    everything = links(names, model.config.model, model.sizes, model.shapes)
    for ours, own in itertools.groupby(everything, lambda link: link.ours):
        weight = model.read(ours)
        for link in own:
            tensor = link.to_theirs(weight)
            if ours == "embedding.table":
                table_names = dict.fromkeys(_table_names(model, names, link, is_tied))
                yield from ((name, _as_read(model, tensor)) for name in table_names)
                if model.config.model.tie_output:
                    yield from _output_layer(model, names, tensor, is_tied)
            elif ours == "embedding.output":
                yield from _output_layer(model, names, tensor, is_tied)
            else:
                yield link.theirs, tensor


def _as_read(model: TrainedModel, table_VM: np.ndarray) -> np.ndarray:
    """No model without an encoder scales its embeddings there."""
    config = model.config.model
    is_scaled = config.scale_embeddings and not config.encoder_layers
    return table_VM * np.float32(config.width**0.5) if is_scaled else table_VM


def _table_names(model: TrainedModel, names: Names, link: Link, is_tied: bool) -> list[str]:
    """Their names for the target's embedding table, which a shared vocabulary also reads."""
    if model.sizes.target:
        return [link.theirs]
    if is_tied:
        return [names.shared]
    return [names.shared, names.whole["source_embedding.table"], link.theirs]


def _output_layer(
    model: TrainedModel, names: Names, table_VM: np.ndarray, is_tied: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Nothing if Transformers takes the shared table for it."""
    if is_tied and not model.sizes.target:
        return
    config = model.config.model
    is_scaled = config.switches.scaled == "output" and config.scale_embeddings
    if is_scaled and not is_tied:  # Transformers scales only the input of a tied layer
        table_VM = table_VM * np.float32(config.width**-0.5)
    yield names.whole["embedding.output"], table_VM


def _write_shards(folder: Path, tensors: Iterator[tuple[str, np.ndarray]]) -> None:
    places: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_in_shards(tensors), 1):
        path = folder / f"model-{number:05}.safetensors"
        safetensors.numpy.save_file(shard, path, {"format": "pt"})
        shutil.copymode(folder / "config.json", path)  # the library gives only its owner access
        _read_back(path, shard)
        places |= dict.fromkeys(shard, path.name)
        total += sum(tensor.nbytes for tensor in shard.values())
    if number == 1:
        path.rename(folder / SAFETENSORS)
    else:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        write_json(as_path(folder / f"{SAFETENSORS}.index.json"), index)


def _in_shards(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def _read_back(path: Path, shard: Mapping[str, np.ndarray]) -> None:
    with safetensors.safe_open(path, "numpy") as file:
        if not all(np.array_equal(file.get_tensor(name), x) for name, x in shard.items()):
            raise RunError(f"{path.name} does not read back as it was written. Check the disk.")
