"""Finding the pairs that repeat an earlier one, among more than any machine could hold.

Shards are grouped into batches of a few million pairs, and hashes into as many partitions. Each
batch sends its hashes to the partitions, and each partition tells the batches which ones repeat.
Both exchanges go through the store. A pair is known by its number in the whole corpus.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gshard_moe.data.batching.faults import Fault
from gshard_moe.data.corpus.source_report import EXAMPLES
from gshard_moe.data.workers import Workspace
from gshard_moe.storage.objects import Store

BATCH_PAIRS = 2_000_000

_TABLE = 1 << 20
_NUMBERED = np.dtype([("hash", "<u8"), ("number", "<i8")])
_NUMBER = np.dtype("<i8")


class Hashed(NamedTuple):
    """A shard, by the name under which `write_hashes` has stored it."""

    name: str
    lines: int
    salt: int  # only pairs with the same one count as equal


class Duplicates(NamedTuple):
    """Those of one shard."""

    number: int
    firsts: list[int]
    batch: int
    offset: int  # of the shard in its batch

    def flags(self, store: Store, folder: str, lines: int) -> np.ndarray:
        """[N]: whether each line is one."""
        bits = np.frombuffer(store.get_needed(f"{folder}/flags.{self.batch}"), np.uint8)
        return np.unpackbits(bits)[self.offset : self.offset + lines].astype(bool)


class _Plan(NamedTuple):
    store: Store
    folder: str
    first_B: np.ndarray  # the number of each batch's first pair

    def send(self, name: str, value_K: np.ndarray, receiver_K: np.ndarray) -> None:
        """Writes the values grouped by their receivers, after a table of where each starts."""
        receiver_K = receiver_K.astype(np.min_scalar_type(len(self.first_B)))  # sorts by radix
        order_K = np.argsort(receiver_K, kind="stable")
        first_B = receiver_K[order_K].searchsorted(np.arange(len(self.first_B) + 1))
        offset_B = _NUMBER.itemsize * len(first_B) + value_K.itemsize * first_B
        content = offset_B.astype(_NUMBER).tobytes() + value_K[order_K].tobytes()
        self.store.put(f"{self.folder}/{name}", content)

    def receive(self, kind: str, receiver: int, dtype: np.dtype) -> np.ndarray:
        """What all have sent to it, in the order of the senders."""
        names = [f"{self.folder}/{kind}.{sender}" for sender in range(len(self.first_B))]
        width = _NUMBER.itemsize
        tables = self._ranges(names, [width * receiver] * len(names), [2 * width] * len(names))
        start_B, end_B = np.frombuffer(tables, _NUMBER).reshape(-1, 2).T
        has_B = end_B > start_B
        names = list(itertools.compress(names, has_B))
        content = self._ranges(names, start_B[has_B].tolist(), (end_B - start_B)[has_B].tolist())
        return np.frombuffer(content, dtype)

    def _ranges(self, names: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> bytes:
        content = b"".join(self.store.ranges(names, starts, sizes))
        if len(content) != sum(sizes):
            raise self.store.lost(self.folder)
        return content


def write_hashes(store: Store, name: str, hash_N: np.ndarray, flag_N: np.ndarray) -> None:
    store.put_packed(name, hash_N.astype("<u8").tobytes() + flag_N.tobytes())


def read_hashes(store: Store, shard: Hashed) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's hash, and its `Fault`s."""
    content = store.get_needed(shard.name)
    hash_N = np.frombuffer(content, "<u8", shard.lines)
    return hash_N ^ np.uint64(shard.salt), np.frombuffer(content, np.uint8, offset=hash_N.nbytes)


def find_duplicates(space: Workspace, shards: Sequence[Hashed], folder: str) -> list[Duplicates]:
    """It writes in `folder`, which the caller removes."""
    first_S = np.cumsum([0, *(shard.lines for shard in shards)])[:-1]
    _, start_B = np.unique(first_S // BATCH_PAIRS, return_index=True)
    bounds = itertools.pairwise([*start_B.tolist(), len(shards)])
    batches = list(enumerate(shards[start:end] for start, end in bounds))
    plan, is_heavy = _Plan(space.store, folder, first_S[start_B]), len(batches) > 1
    list(space.map(functools.partial(_send_hashes, plan), batches, is_heavy))
    list(space.map(functools.partial(_send_repeats, plan), range(len(batches)), is_heavy))
    found = space.map(functools.partial(_collect, plan), batches, is_heavy)
    return list(itertools.chain.from_iterable(found))


def _send_hashes(plan: _Plan, batch: tuple[int, Sequence[Hashed]]) -> None:
    """Only the first of equal pairs is sent, so that a common pair floods no partition."""
    number, shards = batch
    hash_N, flag_N = map(
        np.concatenate, zip(*(read_hashes(plan.store, x) for x in shards), strict=True)
    )
    is_repeat_N = _is_repeat(hash_N)
    is_filled_N = flag_N & Fault.empty.value == 0
    plan.store.put_packed(f"{plan.folder}/own.{number}", (is_repeat_N & is_filled_N).tobytes())
    index_K = np.flatnonzero(~is_repeat_N & is_filled_N)
    sent_K = np.empty(len(index_K), _NUMBERED)
    sent_K["hash"], sent_K["number"] = hash_N[index_K], plan.first_B[number] + index_K
    plan.send(f"hashes.{number}", sent_K, sent_K["hash"] // _TABLE % len(plan.first_B))


def _send_repeats(plan: _Plan, partition: int) -> None:
    sent_K = plan.receive("hashes", partition, _NUMBERED)
    number_R = sent_K["number"][_is_repeat(sent_K["hash"])]
    plan.send(f"repeats.{partition}", number_R, plan.first_B.searchsorted(number_R, "right") - 1)


def _collect(plan: _Plan, batch: tuple[int, Sequence[Hashed]]) -> list[Duplicates]:
    number, shards = batch
    is_repeat_N = np.frombuffer(plan.store.get_needed(f"{plan.folder}/own.{number}"), bool).copy()
    is_repeat_N[plan.receive("repeats", number, _NUMBER) - plan.first_B[number]] = True
    plan.store.put_packed(f"{plan.folder}/flags.{number}", np.packbits(is_repeat_N).tobytes())
    found, offset = [], 0
    for shard in shards:
        line_K = np.flatnonzero(is_repeat_N[offset : offset + shard.lines])
        found.append(Duplicates(len(line_K), line_K[:EXAMPLES].tolist(), number, offset))
        offset += shard.lines
    return found


def _is_repeat(hash_N: np.ndarray) -> np.ndarray:
    """Only values that share their last bits with a repeated one need the slow, stable sort."""
    sorted_N = np.sort(hash_N)
    is_suspect_T = np.zeros(_TABLE, bool)
    is_suspect_T[sorted_N[1:][sorted_N[1:] == sorted_N[:-1]] % _TABLE] = True
    is_repeat_N = is_suspect_T[hash_N % _TABLE]
    index_K = np.flatnonzero(is_repeat_N)
    _, first_U = np.unique(hash_N[index_K], return_index=True)
    is_repeat_N[index_K[first_U]] = False
    return is_repeat_N
