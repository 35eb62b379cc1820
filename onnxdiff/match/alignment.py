"""The best order-keeping pairing of two sequences."""

from collections.abc import Callable

import numpy as np

# Only pairs this near the diagonal (beyond the difference in length) are weighed, which keeps the time linear.
_BAND = 128


def align(rows: int, columns: int, scores: Callable[[int, slice], np.ndarray]) -> list[tuple[int, int]]:
    """Pairs that maximise the total score. `scores(i, js)` rates row `i` against some columns; 0 or less forbids.

    Of equally good pairings, the one with the earliest pairs wins.
    """
    reach = abs(rows - columns) + _BAND
    best = np.zeros(columns + 1)
    steps = []
    for row in range(rows):
        start, stop = max(0, row - reach), min(columns, row + reach + 1)
        above = best[start : stop + 1].copy()
        paired = above[:-1] + scores(row, slice(start, stop))
        best[start + 1 : stop + 1] = np.maximum.accumulate(np.maximum(above[1:], paired))
        best[stop + 1 : stop + 2] = best[stop]
        here = best[start + 1 : stop + 1]
        steps.append((start, here <= above[1:], here <= best[start:stop]))
    pairs = []
    row, column = rows - 1, columns - 1
    while row >= 0 and column >= 0:
        start, skips_row, skips_column = steps[row]
        offset = column - start
        if offset >= len(skips_row):
            column -= 1
        elif offset < 0 or skips_row[offset]:
            row -= 1
        elif skips_column[offset]:
            column -= 1
        else:
            pairs.append((row, column))
            row, column = row - 1, column - 1
    return pairs[::-1]
