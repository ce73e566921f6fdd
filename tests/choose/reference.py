"""The documented rules in plain Python, sharing no code with the package."""

import itertools
import math
from collections import defaultdict
from fractions import Fraction

G, WORD = 0x9E3779B97F4A7C15, 2**64


def mix(z):
    z %= WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % WORD
    return z ^ z >> 31


def priority(seed, stream, row):
    return mix(mix(mix(seed + G) + stream) + (row + 1) * G)


def by_priority(rows, seed, stream=0):
    key = mix(mix(seed + G) + stream)
    return sorted(map(int, rows), key=lambda row: mix(key + (row + 1) * G))


def by_arrival(labels, shape, chunk_shape, seed):
    """Return each label's rows, eligible or not, in the order of a draw that shares chunks."""
    s, cells = math.prod(chunk_shape), defaultdict(list)
    for row, place in enumerate(itertools.product(*map(range, shape))):
        b = 0
        for at, length, step in zip(place, shape, chunk_shape, strict=True):
            b = b * math.ceil(length / step) + at // step
        cells[labels[row], b].append(row)
    key, arrivals = mix(mix(seed + G) - 2 * s), defaultdict(list)
    for (label, b), rows in cells.items():
        chunk_key, arrival = mix(key + (b + 1) * G), 0.0
        for i, row in enumerate(by_priority(rows, seed, 1 - 2 * s)):
            u = ((mix(chunk_key + (i + 1) * G) >> 11) + 1) / 2**53
            arrival += -math.log(u) / (len(rows) - i)
            arrivals[label].append((arrival, b, i, row))
    return {label: [row for *_, row in sorted(own)] for label, own in arrivals.items()}


def rows_of(labels, label):
    return [row for row, own in enumerate(labels) if own == label]


def water_fill(sizes, wanted, weights):
    """Find the level between two corners of the piecewise linear total, and round."""
    weights = [Fraction(w if size else 0) for w, size in zip(weights, sizes, strict=True)]
    live = [(w, size) for w, size in zip(weights, sizes, strict=True) if w]
    wanted = min(wanted, sum(size for _, size in live))
    least = int(wanted >= len(live))

    def quotas(t):
        return [w and min(max(t * w, least), s) for w, s in zip(weights, sizes, strict=True)]

    corners = sorted({Fraction(0), *(edge / w for w, size in live for edge in (least, size))})
    high = next(t for t in corners if sum(quotas(t)) >= wanted)
    low = max((t for t in corners if t < high), default=high)
    rise = sum(quotas(high)) - sum(quotas(low))
    exact = quotas(low + (high - low) * (wanted - sum(quotas(low))) / rise if rise else high)
    counts = [int(quota) for quota in exact]
    for at in sorted(range(len(sizes)), key=lambda at: -(exact[at] % 1))[: wanted - sum(counts)]:
        counts[at] += 1
    return counts


def blend(sizes):
    k, total = sum(size > 0 for size in sizes), sum(sizes)
    return [size and (Fraction(1, k) + Fraction(size, total)) / 2 for size in sizes]


def greedy(sizes, wanted):
    wanted = min(wanted, sum(sizes))
    counts = [min(round(wanted * w), size) for w, size in zip(blend(sizes), sizes, strict=True)]
    room = [size - count for size, count in zip(sizes, counts, strict=True)]
    for at in sorted(range(len(sizes)), key=lambda at: (room[at] == 0, room[at])):
        counts[at] += max(min(wanted - sum(counts), room[at]), -counts[at])
    return counts
