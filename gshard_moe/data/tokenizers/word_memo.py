"""Encoding much text word by word. Words repeat, so most are looked up, and all at once.

In names, T counts bytes, W words, S the slots of the table, K the words that it lacks, and U
the distinct ones among those.
"""

import threading
from collections.abc import Callable

import numpy as np

from gshard_moe.data.tokenizers.protocol import Ragged

_SLOT_BITS = 20
_MOST_TOKENS = 2_000_000  # in the memo, which then starts again
_LONGEST = 64  # bytes. A longer word is seldom seen twice.
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_MASK_8 = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


class WordMemo:
    """Knows a word by a hash of 64 bits. Of two that want the same slot, the later one gets it."""

    _known: Ragged  # the ids of each word

    def __init__(self, encode: Callable[[list[bytes]], list[list[int]]]) -> None:
        self._encode = encode
        self._lock = threading.Lock()
        self._forget()

    def ragged(self, text: bytes) -> Ragged:
        """The ids of each line. All must end in a line feed, and only spaces separate words."""
        byte_T = np.frombuffer(text, np.uint8)
        end_W = np.flatnonzero((byte_T == ord(" ")) | (byte_T == ord("\n")))
        start_W = np.append(0, end_W[:-1] + 1)
        with self._lock:
            words = self._words(text, start_W, end_W)
        tokens_so_far_N = words.length_N.cumsum()[byte_T[end_W] == ord("\n")]
        return Ragged(words.token_T, np.diff(tokens_so_far_N, prepend=0))

    def _words(self, text: bytes, start_W: np.ndarray, end_W: np.ndarray) -> Ragged:
        if len(self._known.token_T) > _MOST_TOKENS:
            self._forget()
        hash_W = _hashes(text, start_W, end_W - start_W)
        slot_W = (hash_W >> np.uint64(64 - _SLOT_BITS)).astype(np.intp)
        place_W = self._place_S[slot_W]
        index_K = np.flatnonzero((self._hash_S[slot_W] != hash_W) | (end_W - start_W > _LONGEST))
        _, first_U, kind_K = np.unique(hash_W[index_K], return_index=True, return_inverse=True)
        index_U = index_K[first_U]
        spans = zip(start_W[index_U].tolist(), end_W[index_U].tolist(), strict=True)
        new, old = Ragged.of(self._encode([text[start:end] for start, end in spans])), self._known
        self._known = Ragged(
            np.append(old.token_T, new.token_T), np.append(old.length_N, new.length_N)
        )
        place_W[index_K] = len(old) + kind_K
        self._hash_S[slot_W[index_U]] = hash_W[index_U]
        self._place_S[slot_W[index_U]] = place_W[index_U]
        return self._known.take(place_W)

    def _forget(self) -> None:
        """An empty slot stands for the empty word, whose hash is 0."""
        self._hash_S = np.zeros(2**_SLOT_BITS, np.uint64)
        self._place_S = np.zeros(2**_SLOT_BITS, np.int32)
        self._known = Ragged.of([[]])


def _hashes(text: bytes, start_W: np.ndarray, length_W: np.ndarray) -> np.ndarray:
    """Mixes in eight bytes at a time. A word that is too long gets a hash of its place instead."""
    eight_T = np.ndarray(len(text), "<u8", text + bytes(8), strides=(1,))
    hash_W = _mixed(_mixed(length_W.astype(np.uint64)) ^ eight_T[start_W] & _mask(length_W))
    index_K = np.flatnonzero(length_W > 8)
    for done in range(8, _LONGEST, 8):
        eight_K = eight_T[start_W[index_K] + done] & _mask(length_W[index_K] - done)
        hash_W[index_K] = _mixed(hash_W[index_K] ^ eight_K)
        index_K = index_K[length_W[index_K] > done + 8]
    hash_W[index_K] = _mixed(hash_W[index_K] ^ index_K.astype(np.uint64))
    return hash_W


def _mask(bytes_W: np.ndarray) -> np.ndarray:
    return _MASK_8[np.minimum(bytes_W, 8)]


def _mixed(x: np.ndarray) -> np.ndarray:
    x = x * _MIXER
    return (x ^ x >> np.uint64(32)) * _MIXER
