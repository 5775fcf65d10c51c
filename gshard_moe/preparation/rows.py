"""The one way from text to rows, be it into the cache or into a prepared folder."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from gshard_moe.audit import findings
from gshard_moe.audit.duplicates import Duplicates, find_duplicates
from gshard_moe.audit.findings import Tally
from gshard_moe.audit.leaks import LeakSearch
from gshard_moe.config import Config, DataConfig
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.discovery import training_corpus
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.files.staging import NOTES
from gshard_moe.data.prepared.folder import Prepared
from gshard_moe.data.prepared.manifest import Entry, Findings, Manifest, tokenization
from gshard_moe.data.prepared.shards import RowFormat
from gshard_moe.data.tokenizers.growth import Change, vocabulary_for
from gshard_moe.data.tokenizers.vocabulary import Vocabulary, build_vocabulary
from gshard_moe.data.workers import Workspace, concurrently
from gshard_moe.errors import UserError
from gshard_moe.preparation.shard_tasks import Shard, cut_into_shards, make_shards, scratch_folder

HeldOutTexts = Mapping[str, Sequence[Bitext]]  # by split


def open_corpus(data: DataConfig, space: Workspace | None = None) -> Corpus | Prepared:
    return Prepared.open(data) if data.prepared else training_corpus(data, space)


def new_vocabulary(corpus: Corpus | Prepared) -> Vocabulary:
    if isinstance(corpus, Prepared):
        return corpus.manifest.read_vocabulary(corpus.store)
    return build_vocabulary(corpus.config, corpus)


def grown_vocabulary(
    config: Config, parent_config: Config, old: Vocabulary, corpus: Corpus | Prepared
) -> tuple[Vocabulary, list[Change]]:
    """The vocabulary with which to fine-tune a parent's model, and how its tables change."""
    if isinstance(corpus, Corpus):
        return vocabulary_for(config, parent_config, old, corpus)
    if corpus.manifest.parent == old.digest:
        found, sizes = (new_vocabulary(corpus), corpus.manifest.growth), corpus.manifest.data.vocab
    else:
        wider, origins = old.extended(corpus)
        found, sizes = (wider, [origins]), parent_config.data.vocab
    if (config.data.vocab.size, config.data.vocab.target_size) != (sizes.size, sizes.target_size):
        raise UserError(
            f"{corpus.store.root} serves data.vocab.size {sizes.size} and target_size "
            f"{sizes.target_size}. Give `prepare --init_from` the same sizes as `train`."
        )
    corpus.require_tokens_of(found[0])
    return found


def with_rows(
    corpus: Corpus | Prepared, vocabulary: Vocabulary, held_out: HeldOutTexts
) -> Prepared:
    """Tokenises, packs and audits whatever of a corpus its store lacks."""
    if isinstance(corpus, Prepared):
        corpus.require_tokens_of(vocabulary)
        return corpus
    row_format = RowFormat.of(corpus.config.row_length, corpus.translates, vocabulary)
    shards = cut_into_shards(corpus, vocabulary, row_format)
    search = LeakSearch([bitext for own in held_out.values() for bitext in own])
    tallies, rows = [Tally() for _ in corpus], {}
    for shard, tally, seen in make_shards(corpus, shards, vocabulary, row_format, search.wanted_W):
        tallies[shard.bitext].add(shard.first_line, tally)
        search.add(shard.bitext, shard.first_line, seen.firsts)
        rows[shard.name] = tally.counts["rows"]
    require_usable(corpus, tallies)
    for shard, (number, firsts, *_) in zip(shards, _duplicates(corpus.space, shards), strict=True):
        repeats = Tally(collections.Counter(duplicates=number), {"duplicates": firsts})
        tallies[shard.bitext].add(shard.first_line, repeats)
    files = _files(shards, rows)

    def of_training(i: int) -> Entry:
        bitext = corpus.bitexts[i]
        found = findings.of_training(corpus, bitext, tallies[i])
        tokens = tokenization(vocabulary, bitext.direction, bitext.tag)
        return _entry("train", bitext, found, tokenization=tokens, shards=files[i])

    def of_held_out(named: tuple[str, Bitext]) -> Entry:
        split, bitext = named
        count, leaks = len(held_out[split]), search.leaks(bitext)
        return _entry(split, bitext, findings.of_held_out(corpus, split, bitext, count, leaks))

    sets = [(split, bitext) for split, own in held_out.items() for bitext in own]
    training = concurrently(of_training, range(len(tallies)), corpus.space.is_remote)
    others = concurrently(of_held_out, sets, corpus.space.is_remote)
    data, reports = corpus.config, list(corpus.sources)
    manifest = Manifest(
        data=data, row_format=row_format, reports=reports, entries=training + others
    )
    return Prepared(data, training, reports, others, corpus.space.store, manifest)


def require_usable(corpus: Corpus, tallies: Sequence[Tally]) -> None:
    counts = [(bitext, own.counts) for bitext, own in zip(corpus, tallies, strict=True)]
    usable = {bitext.direction for bitext, n in counts if n["rows"]}
    for bitext, n in counts:
        if bitext.direction not in usable:
            remedy = (
                "Raise data.row_length" if n["too_long"] else "Check the files and their columns"
            )
            raise UserError(
                f"{bitext.direction} has no usable pair. In {bitext.origin}, {n['empty']:,} have "
                f"an empty side and {n['too_long']:,} are longer than "
                f"{corpus.config.row_length} tokens. {remedy}."
            )


def _duplicates(space: Workspace, shards: Sequence[Shard]) -> list[Duplicates]:
    hashed = [shard.hashed for shard in shards]

    def find() -> list[Duplicates]:
        with scratch_folder(space.store) as folder:
            return find_duplicates(space, hashed, folder)

    return space.store.remembered(NOTES, ["duplicates", hashed], find)


def _files(
    shards: Sequence[Shard], rows: Mapping[str, int]
) -> dict[int, list[tuple[str, list[int]]]]:
    """The `shards` of each bitext's entry."""
    files: dict[int, list[tuple[str, list[int]]]] = collections.defaultdict(list)
    for shard in shards:
        if not shard.number:
            files[shard.bitext].append((shard.key, []))
        files[shard.bitext][-1][1].append(rows[shard.name])
    return files


def _entry(split: str, bitext: Bitext, found: Findings, **more: Any) -> Entry:
    same = ("source", "direction", "tag", "origin", "size", "digests")
    return Entry(split=split, findings=found, **{x: getattr(bitext, x) for x in same}, **more)
