"""Translation sets from TensorFlow Datasets, read without TensorFlow."""

import functools
import importlib
import importlib.util
import itertools
import logging
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import requests
import tensorflow_datasets as tfds
import urllib3

from gshard_moe.config import DataConfig, Direction, Source
from gshard_moe.config.data import TFDS_PREFIX
from gshard_moe.data.files.lines import Skip, raw_lines
from gshard_moe.data.files.staging import Draft, Recipe, stage
from gshard_moe.data.files.text_file import TextFile
from gshard_moe.data.formats.columns import Hints, Record
from gshard_moe.data.formats.json_parquet import read_objects
from gshard_moe.data.formats.line_aligned import for_each_language, stage_lines, without_invalid
from gshard_moe.data.formats.readers import OpenSource, Reading
from gshard_moe.data.formats.records import Portion, RecordReader
from gshard_moe.data.workers import Workspace
from gshard_moe.errors import RunError, UserError
from gshard_moe.storage.paths import as_path

log = logging.getLogger(__name__)


_SPLIT_NAMES = {"train": ["train"], "dev": ["validation", "dev"], "test": ["test"]}
_TOKENIZED = ("ted_multi_translate", "ted_hrlr_translate")  # tokenised with Moses (Qi et al. 2018)
_CHUNK_EXAMPLES = 10_000
_BAD_DOWNLOADS = (
    tfds.download.DownloadError,
    tfds.core.download.download_manager.NonMatchingChecksumError,
    tfds.core.download.extractor.ExtractError,
    tfds.core.download.extractor.UnsafeArchiveError,
)
_NEEDS_TENSORFLOW = "needs TensorFlow. Install the extra: pip install '.[tensorflow]'"


class _Split(NamedTuple):
    """One split of a prepared dataset, in a form that a worker can open too."""

    name: str
    data_dir: str | None
    split: str

    @classmethod
    def of(cls, source: Source, split: str) -> Self:
        name = str(source).removeprefix(TFDS_PREFIX)
        splits = _prepared(name, source.data_dir).info.splits
        chosen = source.split or next((s for s in _SPLIT_NAMES[split] if s in splits), split)
        try:
            splits[chosen].file_instructions  # noqa: B018
        except (KeyError, ValueError, AssertionError):
            raise UserError(
                f"tfds:{name} has no split '{chosen}', only {', '.join(splits)}. "
                f"Write {{path: 'tfds:{name}', split: 'train[:1000]'}} to choose one."
            ) from None
        return cls(name, source.data_dir, chosen)

    @property
    def builder(self) -> Any:
        return _prepared(self.name, self.data_dir)

    def stamp(self) -> Any:
        shards = self.builder.info.splits[self.split].file_instructions
        stats = [tfds.core.Path(shard.filename).stat() for shard in shards]
        return [str(self.builder.data_dir), self.split, [(x.length, x.mtime) for x in stats]]

    def readings(
        self, hints: Hints, skip: Skip | None
    ) -> Iterator[tuple[Reading, Iterable[Record]]]:
        reading = Reading(f"tfds:{self.name}", skip, "example")

        def counted() -> Iterator[Any]:
            for reading.line, example in enumerate(self._examples(), 1):
                yield example

        records = read_objects(counted(), hints, reading)
        is_tokenized = self.name.startswith(_TOKENIZED)
        yield reading, map(_detokenized_record, records) if is_tokenized else records

    def stage_feature(self, feature: str, language: str, lenient: bool, draft: Draft) -> None:
        lines = (example[feature].rstrip(b"\n") for example in self._examples())
        if self.name.startswith(_TOKENIZED):
            lines = (_detokenize(line.decode(), language).encode() for line in lines)
        groups = iter(lambda: list(itertools.islice(lines, _CHUNK_EXAMPLES)), [])
        chunks = (b"\n".join([*group, b""]) for group in groups)
        name = f"tfds:{self.name}"
        stage_lines(name, raw_lines(chunks, name, None, lenient), draft)

    def _examples(self) -> Iterable[Any]:
        log.info("Reading tfds:%s, split %s", self.name, self.split)
        if self.builder.info.file_format in tfds.core.FileFormat.with_random_access():
            return self.builder.as_data_source(self.split)
        if importlib.util.find_spec("tensorflow"):
            return self.builder.as_dataset(self.split).as_numpy_iterator()
        raise UserError(f"tfds:{self.name} is stored as TFRecord, which {_NEEDS_TENSORFLOW}.")


def open_tfds(source: Source, split: str, config: DataConfig, space: Workspace) -> RecordReader:
    dataset = _Split.of(source, split)
    hints = Hints(_columns(source), sorted(config.named_languages))
    if len(hints.columns) == 1:
        raise UserError(f"For translation, the columns of {source} need two languages.")
    portion = Portion([dataset.stamp(), hints], functools.partial(dataset.readings, hints))
    lenient = source.bad_rows == "skip"
    return RecordReader(str(source), [[portion]], config.directions, space, lenient)


class MonolingualTfds(OpenSource):
    """The lines of one text feature, for a language model."""

    def __init__(self, source: Source, split: str, space: Workspace) -> None:
        super().__init__(space)
        self._source, self._dataset = source, _Split.of(source, split)

    def languages(self) -> set[str]:
        return set()

    def files(self, directions: Sequence[Direction]) -> dict[Direction, list[TextFile]]:
        features = for_each_language(self._source, directions, self._feature)
        return {d: [self._text(feature, d.target)] * 2 for d, feature in features.items()}

    def why_not(self, direction: Direction) -> str:
        return "its language must be named in data.directions"

    def _feature(self, direction: Direction) -> str:
        language = direction.target
        features = self._dataset.builder.info.features
        texts = [name for name, kind in features.items() if isinstance(kind, tfds.features.Text)]
        given = _columns(self._source).get(language)
        wanted = [given] if given else [language, "text", *(texts if len(texts) == 1 else ())]
        if not (name := next((name for name in wanted if name in texts), None)):
            raise UserError(
                f"Which feature of {self._source} holds the text? Name one of {texts} in the "
                f"source, as in columns: {{{language}: NAME}}."
            )
        return name

    def _text(self, feature: str, language: str) -> TextFile:
        name, lenient = str(self._source), self._source.bad_rows == "skip"
        write = functools.partial(self._dataset.stage_feature, feature, language, lenient)
        [made] = stage(self.space, [Recipe([self._dataset.stamp(), feature, lenient], write)])
        text = TextFile(name, [[made.piece("text", [name])]])
        return without_invalid([text], self)[0] if lenient else text


def _columns(source: Source) -> dict[str, Any]:
    return source.columns if isinstance(source.columns, dict) else {}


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
    except (requests.RequestException, urllib3.exceptions.HTTPError, *_BAD_DOWNLOADS) as error:
        raise RunError(
            f"Could not download tfds:{name}: {str(error).strip().removesuffix('.')}. Try again. "
            "If its host is gone, point the config at a copy, or take the preset opus100."
        ) from None
    except (ValueError, OSError) as error:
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
