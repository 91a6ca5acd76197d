"""The compiled loops over keys. Indices are unsigned where that spares Numba's test for sign."""

from functools import cache

import numpy as np

from outcore.kernels.jit.compile import Input, Loop, Output, jit, jit_inline
from outcore.kernels.jit.lanes import address_of, load, prefetch

_BLOCK = 256
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_ONES = np.uint64(2**64 - 1)


def choose_width(keys: np.ndarray) -> int:
    """Return the width for which a loop is compiled. That for 0 takes any width, more slowly."""
    return keys.shape[1] if keys.shape[1] <= 2 else 0


@jit_inline
def _reverse_bytes(word: np.uint64) -> np.uint64:
    """The compiler makes one instruction of this."""
    result = np.uint64(0)
    for shift in range(0, 64, 8):
        result = result << np.uint64(8) | word >> np.uint64(shift) & np.uint64(0xFF)
    return result


@cache
def make_packer(fixed: int) -> Loop:
    """Return the loop that cuts keys from text, which goes on for a key's width past its end."""

    def pack_text(text: Input, edges: Input, out: Output) -> None:
        width = np.uint64(fixed or out.shape[1])
        words = out.reshape(-1)
        for row in range(np.uint64(len(out))):
            start, size = address_of(text) + edges[row], edges[row + np.uint64(1)] - edges[row]
            for word in range(width):
                bits = _reverse_bytes(load(_ONES, start, 8 * np.int64(word)))
                half = np.uint64(4 * min(8, max(0, size - 8 * np.int64(word))))
                words[row * width + word] = bits & ~(_ONES >> half >> half)

    return jit(pack_text)


@cache
def make_inserter(fixed: int) -> Loop:
    """Return the loop that numbers keys in the order in which they first come."""

    def insert(keys: Input, slots: Output, kept: Output, count: int, codes: Output) -> int:
        width, mask = np.uint64(fixed or keys.shape[1]), np.uint64(len(slots) - 1)
        homes = np.empty(_BLOCK, np.uint64)
        for top in range(0, len(keys), _BLOCK):
            first, rows = np.uint64(top), np.uint64(min(_BLOCK, len(keys) - top))
            # These passes have no branches, so their misses of the cache overlap.
            for at in range(rows):
                mixed = np.uint64(0)
                for word in range(width):
                    mixed ^= keys[first + at, word]
                    mixed = (mixed ^ mixed >> np.uint64(32)) * _MIXER
                mixed = (mixed ^ mixed >> np.uint64(29)) * _MIXER
                homes[at] = mixed >> np.uint64(32) & mask
                prefetch(address_of(slots) + 4 * np.int64(homes[at]), 1)
            for at in range(rows):
                codes[first + at] = code = slots[homes[at]] - 1
                prefetch(address_of(kept) + code * kept.strides[0], 1)
            for at in range(rows):
                code, differs = codes[first + at], np.uint64(0)
                for word in range(width):
                    differs |= kept[np.uint64(max(code, 0)), word] ^ keys[first + at, word]
                codes[first + at] = code | -np.int32(differs != 0)
            for at in range(rows):
                row, slot = first + at, homes[at]
                while codes[row] < 0:
                    if slots[slot] == 0:
                        if count == len(kept):
                            return -1
                        for word in range(width):
                            kept[np.uint64(count), word] = keys[row, word]
                        count += 1
                        slots[slot] = count
                    code, differs = slots[slot] - 1, np.uint64(0)
                    for word in range(width):
                        differs |= kept[np.uint64(code), word] ^ keys[row, word]
                    codes[row] = code | -np.int32(differs != 0)
                    slot = (slot + np.uint64(1)) & mask
        return count

    return jit(insert)


@cache
def make_partitioner(fixed: int) -> Loop:
    """Return the loop that orders keys by bucket, and notes in `places` where each has gone.

    There are 2**n sorted `splitters`, each the first key of its bucket. `edges` starts as zeros.
    """

    def partition(
        keys: Input, splitters: Input, out: Output, places: Output, edges: Output
    ) -> None:
        width, one = np.uint64(fixed or keys.shape[1]), np.uint64(1)
        words, bounds, moved = keys.reshape(-1), splitters.reshape(-1), out.reshape(-1)
        for top in range(0, len(keys), _BLOCK):
            first, stop = np.uint64(top), np.uint64(min(top + _BLOCK, len(keys)))
            places[first:stop] = 0
            step = np.uint64(len(splitters) // 2)
            while step:  # A block's binary searches advance together, without branches.
                for row in range(first, stop):
                    splitter, is_less = np.uint32(places[row]) + step, False
                    for back in range(one, width + one):
                        word = words[(row + one) * width - back]
                        bound = bounds[(splitter + one) * width - back]
                        is_less = (word < bound) | ((word == bound) & is_less)
                    places[row] = splitter - (step & -np.uint64(is_less))
                step >>= one
            for row in range(first, stop):
                edges[np.uint64(places[row] + 1)] += 1
        for bucket in range(len(splitters)):
            edges[bucket + 1] += edges[bucket]
        cursors = edges.copy()
        for row in range(np.uint64(len(keys))):
            own = np.uint64(places[row])
            place = np.uint64(cursors[own])
            cursors[own] += 1
            places[row] = place
            for at in range(width):
                moved[place * width + at] = words[row * width + at]

    return jit(partition)


@jit
def translate(codes: Input, table: Input, out: Output) -> None:
    """Write `table[codes]`, which may overwrite the codes. A code of -1 takes the last element."""
    for row in range(np.uint64(len(codes))):
        out[row] = table[codes[row]]


@jit
def mark_used(codes: Input, is_used: Output) -> bool:
    """Mark `code + 1` for each code, and return whether all of those fit."""
    highest = np.uint32(0)
    for row in range(np.uint64(len(codes))):
        highest = max(highest, np.uint32(codes[row] + 1))
    if highest >= len(is_used):
        return False
    for row in range(np.uint64(len(codes))):
        is_used[np.uint32(codes[row] + 1)] = True
    return True
