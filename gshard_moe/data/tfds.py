"""Translation sets from TensorFlow Datasets, read without TensorFlow."""

import functools
import importlib.util
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from gshard_moe.config import Direction, Source
from gshard_moe.data.cache import cached_json
from gshard_moe.data.records import Record, extract
from gshard_moe.errors import UserError

log = logging.getLogger(__name__)

_SPLIT_NAMES = {"train": ["train"], "dev": ["validation", "dev"], "test": ["test"]}
_FIELDS = {"source_language", "source_sentence", "target_language", "target_sentence"}
_NEEDS_TENSORFLOW = "needs TensorFlow. Install the extra: pip install '.[tensorflow]'"


class Tfds:
    def __init__(self, source: Source, split: str) -> None:
        self.name = str(source).removeprefix("tfds:")
        self.builder = _prepared(self.name, source.data_dir)
        splits = self.builder.info.splits
        self.split = source.split or next((s for s in _SPLIT_NAMES[split] if s in splits), split)
        try:
            shards = splits[self.split].file_instructions
        except (KeyError, ValueError, AssertionError):
            raise UserError(
                f"tfds:{self.name} has no split '{self.split}', only {', '.join(splits)}. "
                f"Write {{path: 'tfds:{self.name}', split: 'train[:1000]'}} to choose one."
            ) from None
        stats = [tfds.core.Path(shard.filename).stat() for shard in shards]
        stamps = [(stat.length, stat.mtime) for stat in stats]
        self.key = ["tfds", str(self.builder.data_dir), self.split, stamps]

    def languages(self) -> set[str]:
        def scan() -> list[str]:
            return sorted({language for record in self._records() for language in record})

        return set(cached_json("languages", self.key, scan))

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[Path]]:
        return extract(self.key, self._records, directions)

    def why_not(self, direction: Direction) -> str:
        return f"its languages are {', '.join(sorted(self.languages()))}"

    def _records(self) -> Iterator[Record]:
        log.info("Reading tfds:%s, split %s", self.name, self.split)
        if self.builder.info.file_format in tfds.core.FileFormat.with_random_access():
            examples = self.builder.as_data_source(self.split)
        elif importlib.util.find_spec("tensorflow"):
            examples = self.builder.as_dataset(self.split).as_numpy_iterator()
        else:
            raise UserError(f"tfds:{self.name} is stored as TFRecord, which {_NEEDS_TENSORFLOW}.")
        return map(self._record, examples)

    def _record(self, example: dict[str, Any]) -> Record:
        if example.keys() >= _FIELDS:
            sides = ("source", "target")
            pairs = [(example[f"{s}_language"], example[f"{s}_sentence"]) for s in sides]
        else:
            texts = next((v for v in example.values() if isinstance(v, dict)), example)
            if texts.keys() >= {"language", "translation"}:
                pairs = list(zip(texts["language"], texts["translation"], strict=True))
            else:
                pairs = list(texts.items())
        return {_text(k): _text(v) for k, v in pairs if isinstance(v, str | bytes)}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


@functools.cache
def _prepared(name: str, data_dir: str | None) -> Any:
    # TFDS would otherwise look for datasets in Google's bucket and in community catalogues.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    try:
        with tfds.core.visibility.set_availables_tmp(
            [tfds.core.visibility.DatasetType.TFDS_PUBLIC]
        ):
            builder = tfds.builder(name, data_dir=data_dir, try_gcs=False)
        if not builder.is_prepared():
            log.info("Downloading and preparing tfds:%s in %s", name, builder.data_dir)
            builder.download_and_prepare(
                file_format="array_record",
                download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            )
    except tfds.core.DatasetNotFoundError:
        raise UserError(
            f"TFDS has no dataset '{name}', and none is prepared in "
            f"{data_dir or 'its data folder'}. Check the name, or set the source's data_dir."
        ) from None
    except ImportError as error:
        if "tensorflow" not in str(error):
            raise
        raise UserError(f"Preparing tfds:{name} {_NEEDS_TENSORFLOW}.") from None
    except (ValueError, OSError, tfds.download.DownloadError) as error:
        raise UserError(f"Cannot load tfds:{name}: {error}") from None
    return builder
