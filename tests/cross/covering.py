"""Choose few cases that hold every meeting of two values: a pairwise covering array.

Here a value is its index in its axis, and a set of cases is an array with a row for each axis and
a column for each case. The choice is greedy, and has nothing random in it.
"""

import inspect
import itertools
from functools import cache, reduce

import numpy as np

from cross.axes import AXES, Case
from cross.rules import RULES, kernel_of, required_meetings

_NAMES = list(AXES)
_AXIS_PAIRS = list(itertools.combinations(range(len(AXES)), 2))
_MAX_CANDIDATE_BYTES = 1000
# A new kernel must bring this many more new pairs. It takes as long as some dozens of cases.
_PAIRS_FOR_A_KERNEL = 5


def axes_of(function):
    """Return the axes after which a function's arguments are named."""
    return [_NAMES.index(name) for name in inspect.signature(function).parameters]


def tabulated(function):
    """Return the list of a function's results for all values of its axes, and the table's shape."""
    values = [AXES[_NAMES[axis]] for axis in axes_of(function)]
    return list(itertools.starmap(function, itertools.product(*values))), list(map(len, values))


def _valid_cases():
    """Return all cases that keep the rules. Each rule prunes as soon as its axes are there."""
    cases = np.zeros((0, 1), np.uint8)
    for axis, values in enumerate(AXES.values()):
        is_valid = np.ones((cases.shape[1], len(values)), bool)
        for rule in RULES:
            if max(axes_of(rule)) == axis:
                results, shape = tabulated(rule)
                table = np.moveaxis(np.reshape(results, shape), axes_of(rule).index(axis), -1)
                is_valid &= table[tuple(cases[each] for each in axes_of(rule) if each != axis)]
        added = np.broadcast_to(np.arange(len(values), dtype=np.uint8), is_valid.shape)[is_valid]
        cases = np.vstack([cases.repeat(is_valid.sum(axis=1), axis=1), added])
    return cases


def _index_of(axis_name, value_name):
    return [value.name for value in AXES[axis_name]].index(value_name)


class _Chooser:
    """The cases that are chosen so far, the pairs that they lack, and the kernels that they use."""

    def __init__(self):
        self.valid = _valid_cases()
        # There are millions of valid cases, so a subset of them is kept as one bit for each.
        self._holders = [
            [np.packbits(column == value) for value in range(len(values))]
            for column, values in zip(self.valid, AXES.values())
        ]
        sizes = [len(values) for values in AXES.values()]
        self.is_lacking = {(a, b): np.ones((sizes[a], sizes[b]), bool) for a, b in _AXIS_PAIRS}
        self.chosen = []

        kernels, shape = tabulated(kernel_of)
        numbers = {kernel: number for number, kernel in enumerate(dict.fromkeys(kernels))}
        self._kernel_numbers = np.reshape([numbers[kernel] for kernel in kernels], shape)
        shape = len(numbers), len(AXES["metric"]), len(AXES["arithmetic"])
        self._is_compiled = np.zeros(shape, bool)

    def _kernels(self, cases):
        number = self._kernel_numbers[tuple(cases[axes_of(kernel_of)])]
        return number, cases[_NAMES.index("metric")], cases[_NAMES.index("arithmetic")]

    def holders(self, meeting):
        """Return the packed bits of the valid cases that have these values, by axis."""
        return reduce(np.bitwise_and, (self._holders[a][value] for a, value in meeting.items()))

    def _candidates(self, meeting):
        """Return the valid cases that have these values, or a sample of them."""
        holders = self.holders(meeting)
        places = np.flatnonzero(holders != 0)
        if len(places) > _MAX_CANDIDATE_BYTES:
            # Multiples of the golden ratio spread evenly, and keep step with no axis.
            steps = np.arange(_MAX_CANDIDATE_BYTES) + len(self.chosen) * _MAX_CANDIDATE_BYTES
            places = places[(steps * (5**0.5 - 1) / 2 % 1 * len(places)).astype(int)]
        byte, bit = np.nonzero(np.unpackbits(holders[places, None], axis=1))
        return self.valid[:, 8 * places[byte] + bit].astype(np.intp)

    def add_case_with(self, meeting):
        """Add the case with these values that brings the most new pairs for the fewest kernels."""
        candidates = self._candidates(meeting)
        gains = _PAIRS_FOR_A_KERNEL * self._is_compiled[self._kernels(candidates)]
        for a, b in _AXIS_PAIRS:
            gains += self.is_lacking[a, b][candidates[a], candidates[b]]
        best = candidates[:, gains.argmax()]

        self.chosen.append(best)
        self._is_compiled[self._kernels(best)] = True
        for a, b in _AXIS_PAIRS:
            self.is_lacking[a, b][best[a], best[b]] = False


class Covering:
    """The chosen ``cases``, and the ``meetings`` that they must hold, as sets of values."""

    def __init__(self):
        chooser = _Chooser()
        values = list(AXES.values())
        self.meetings = []
        for named in required_meetings():
            meeting = {_NAMES.index(axis): _index_of(axis, name) for axis, name in named.items()}
            if chooser.holders(meeting).any():
                chooser.add_case_with(meeting)
                self.meetings.append({values[axis][index] for axis, index in meeting.items()})

        # The pairs that the fewest cases hold go first, as the others mostly come along with them.
        pairs = sorted(
            (np.count_nonzero(chooser.holders({a: i, b: j})), a, b, i, j)
            for a, b in _AXIS_PAIRS
            for i, j in np.ndindex(chooser.is_lacking[a, b].shape)
        )
        for frequency, a, b, i, j in pairs:
            if frequency == 0:
                continue
            self.meetings.append({values[a][i], values[b][j]})
            if chooser.is_lacking[a, b][i, j]:
                chooser.add_case_with({a: i, b: j})

        # Neighbours in this order share kernels, and are likely to go to one worker.
        metric = _NAMES.index("metric")
        ordered = sorted(chooser.chosen, key=lambda case: (case[metric], *case))
        self.cases = [Case(*map(list.__getitem__, values, case)) for case in ordered]


covering = cache(Covering)
