"""Translation sets from TensorFlow Datasets, read without TensorFlow."""

import functools
import importlib
import importlib.util
import logging
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from gshard_moe.config import DataConfig, Direction, Source
from gshard_moe.config.data import TFDS_PREFIX
from gshard_moe.data.files.archives import File
from gshard_moe.data.files.lines import Skip
from gshard_moe.data.files.text_file import Text, TextFile
from gshard_moe.data.formats.columns import Hints, Record
from gshard_moe.data.formats.json_parquet import read_objects
from gshard_moe.data.formats.line_aligned import on_both_sides, scan_aligned
from gshard_moe.data.formats.readers import Reading
from gshard_moe.data.formats.records import RecordReader
from gshard_moe.errors import UserError
from gshard_moe.storage.cache import cached
from gshard_moe.storage.paths import as_path

log = logging.getLogger(__name__)


_SPLIT_NAMES = {"train": ["train"], "dev": ["validation", "dev"], "test": ["test"]}
_TOKENIZED = ("ted_multi_translate", "ted_hrlr_translate")  # tokenised with Moses (Qi et al. 2018)
_NEEDS_TENSORFLOW = "needs TensorFlow. Install the extra: pip install '.[tensorflow]'"


class Tfds(RecordReader):
    def __init__(self, source: Source, split: str, config: DataConfig) -> None:
        self.source = source
        self.name = str(source).removeprefix(TFDS_PREFIX)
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
        columns = source.columns if isinstance(source.columns, dict) else {}
        self.hints = Hints(columns, sorted(config.named_languages))
        self._stamp = [str(self.builder.data_dir), self.split, stamps]
        self._is_tokenized = self.name.startswith(_TOKENIZED)
        key = [self._stamp, self.hints]
        super().__init__(
            str(source), key, self._parts, config.directions, source.bad_rows == "skip"
        )

    def _parts(self, skip: Skip | None) -> Iterator[tuple[Reading, Iterable[Record]]]:
        if len(self.hints.columns) == 1:
            raise UserError(f"For translation, the columns of tfds:{self.name} need two languages.")
        reading = Reading(f"tfds:{self.name}", skip, "example")

        def counted() -> Iterator[Any]:
            for reading.line, example in enumerate(self._examples(), 1):
                yield example

        records = read_objects(counted(), self.hints, reading)
        yield reading, map(_detokenized_record, records) if self._is_tokenized else records

    def _examples(self) -> Iterable[Any]:
        log.info("Reading tfds:%s, split %s", self.name, self.split)
        if self.builder.info.file_format in tfds.core.FileFormat.with_random_access():
            return self.builder.as_data_source(self.split)
        if importlib.util.find_spec("tensorflow"):
            return self.builder.as_dataset(self.split).as_numpy_iterator()
        raise UserError(f"tfds:{self.name} is stored as TFRecord, which {_NEEDS_TENSORFLOW}.")


class MonolingualTfds(Tfds):
    """The lines of one text feature, for a language model."""

    def languages(self) -> set[str]:
        return set()

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        return on_both_sides(self.source, directions, self._text_file, self._scan)

    def why_not(self, direction: Direction) -> str:
        return "its language must be named in data.directions"

    def _scan(self, files: list[File]) -> list[TextFile]:
        scanned, skipped = scan_aligned(list(map(Text, files)), self.source.bad_rows == "skip")
        self.skipped |= skipped
        return scanned

    def _text_file(self, direction: Direction) -> File:
        language = direction.target
        features = self.builder.info.features
        texts = [name for name, kind in features.items() if isinstance(kind, tfds.features.Text)]
        given = self.hints.columns.get(language)
        wanted = [given] if given else [language, "text", *(texts if len(texts) == 1 else ())]
        if not (name := next((name for name in wanted if name in texts), None)):
            raise UserError(
                f"Which feature of tfds:{self.name} holds the text? Name one of {texts} in the "
                f"source, as in columns: {{{language}: NAME}}."
            )

        def write(folder: Path) -> None:
            lines = (example[name].rstrip(b"\n") for example in self._examples())
            if self._is_tokenized:
                lines = (_detokenize(line.decode(), language).encode() for line in lines)
            with (folder / "text").open("wb") as file:
                file.writelines(line + b"\n" for line in lines)

        return File(str(self.source), cached("text", ["tfds", self._stamp, name], write) / "text")


def _register(name: str) -> None:
    """Imports a set's module, without which TFDS does not find WMT and other older sets."""
    package = importlib.import_module("tensorflow_datasets.translate")
    for module in pkgutil.iter_modules(package.__path__):
        if name.startswith(module.name):
            importlib.import_module(f"{package.__name__}.{module.name}")


@functools.cache
def _prepared(name: str, data_dir: str | None) -> Any:
    # TFDS would otherwise look for datasets in Google's bucket and in community catalogues.
    # It has no public switch for the bucket.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    try:
        with tfds.core.visibility.set_availables_tmp(
            [tfds.core.visibility.DatasetType.TFDS_PUBLIC]
        ):
            _register(name)
            builder = tfds.builder(name, data_dir=data_dir and as_path(data_dir), try_gcs=False)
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


def _detokenize(text: str, language: str) -> str:
    """Undoes Moses's tokenisation and escaping, which would inflate BLEU."""
    return _detokenizer(language.partition("-")[0]).detokenize(text.split(), unescape=True)


def _detokenized_record(record: Record) -> Record:
    return {
        tag: _detokenize(own, tag) if isinstance(own, str) else [_detokenize(x, tag) for x in own]
        for tag, own in record.items()
    }


@functools.cache
def _detokenizer(language: str) -> Any:
    from sacremoses import MosesDetokenizer  # which is slow to import

    return MosesDetokenizer(language)
