"""Translation sets from TensorFlow Datasets, read without TensorFlow."""

import functools
import importlib
import importlib.util
import logging
import pkgutil
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow_datasets as tfds

from gshard_moe.config import Source
from gshard_moe.data.columns import Hints, Record
from gshard_moe.data.objects import read_objects
from gshard_moe.data.records import RecordReader
from gshard_moe.errors import UserError

log = logging.getLogger(__name__)

_SPLIT_NAMES = {"train": ["train"], "dev": ["validation", "dev"], "test": ["test"]}
_NEEDS_TENSORFLOW = "needs TensorFlow. Install the extra: pip install '.[tensorflow]'"


class Tfds(RecordReader):
    def __init__(self, source: Source, split: str, named: Collection[str]) -> None:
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
        self.hints = Hints(
            source.columns if isinstance(source.columns, dict) else {}, sorted(named)
        )
        super().__init__(
            str(source), [str(self.builder.data_dir), self.split, stamps, self.hints], self._read
        )

    def _read(self) -> Iterator[Record]:
        log.info("Reading tfds:%s, split %s", self.name, self.split)
        if self.builder.info.file_format in tfds.core.FileFormat.with_random_access():
            examples = self.builder.as_data_source(self.split)
        elif importlib.util.find_spec("tensorflow"):
            examples = self.builder.as_dataset(self.split).as_numpy_iterator()
        else:
            raise UserError(f"tfds:{self.name} is stored as TFRecord, which {_NEEDS_TENSORFLOW}.")
        return read_objects(enumerate(examples, 1), self.hints, f"tfds:{self.name}, example")


def _register(name: str) -> None:
    """TFDS does not find WMT and its other older sets by name until their module is imported."""
    package = importlib.import_module("tensorflow_datasets.translate")
    for module in pkgutil.iter_modules(package.__path__):
        if name.startswith(module.name):
            importlib.import_module(f"{package.__name__}.{module.name}")


@functools.cache
def _prepared(name: str, data_dir: str | None) -> Any:
    # TFDS would otherwise look for datasets in Google's bucket and in community catalogues.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    try:
        with tfds.core.visibility.set_availables_tmp(
            [tfds.core.visibility.DatasetType.TFDS_PUBLIC]
        ):
            _register(name)
            builder = tfds.builder(name, data_dir=data_dir, try_gcs=False)
        if not builder.is_prepared():
            # TFDS's own sets come as archives. Better to say so before gigabytes are downloaded.
            shipped = type(builder).__module__.startswith("tensorflow_datasets.")
            if shipped and not importlib.util.find_spec("tensorflow"):
                raise ImportError("tensorflow")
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
