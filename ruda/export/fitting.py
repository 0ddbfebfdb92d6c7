"""Finds the formula of a number from its value in each trace.

A formula has at most a few free integers, and must give every one of the many values exactly.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from .formulas import Column, Formula, Size, applied

RECENT = 10  # so many of the latest sizes are combined with each other, besides the inputs'
STRIDES = range(2, 513)


class Fitter:
    """Holds the sizes that are known at some step of a program, for the formulas of later ones.

    `period` is the largest divisor in a formula that was found although the traces lack some
    remainders by it. Traces at those could still show it to be wrong.
    """

    def __init__(self) -> None:
        self._sizes: dict[Column, Formula] = {}
        self._floats: dict[Column, Formula] = {}
        self.period = 0

    def copy(self) -> "Fitter":
        other = Fitter()
        other._sizes, other._floats = self._sizes.copy(), self._floats.copy()
        return other

    def learn(self, size: Size) -> Size:
        return self._sizes.setdefault(size.values, size) if isinstance(size, Formula) else size

    def measured(self, column: Column) -> Size:
        """The size of an axis of a result. It needs no formula, since the graph can look."""
        return column[0] if len(set(column)) == 1 else self.learn(Formula(column))

    def fitted(self, column: Column) -> float | Formula | None:
        """None if no formula gives these values."""
        first = column[0]
        if all(x == first for x in column) or all(x != x for x in column):
            return first  # type: ignore[no-any-return]
        if type(first) is int:
            return self._integer(column)
        if not all(map(math.isfinite, column)):
            return None
        if column not in self._floats:
            whole = self._integer(tuple(map(int, column))) if _are_whole(column) else None
            found = self._float(column) if whole is None else whole
            if found is None:
                return None
            self._floats[column] = found
        return self._floats[column]

    def _integer(self, column: Column) -> Formula | None:
        if column in self._sizes:
            return self._sizes[column]
        guesses = itertools.chain(
            self._linear(column, range(len(column))),
            (_line(product, column, range(len(column))) for product in self._products()),
            self._clamped(column),
            self._rounded(column),
            self._halved(column),
            self._wrapped(column),
        )
        for guess in guesses:
            if type(guess) is Formula and guess.values == column:
                return self._sizes.setdefault(column, guess)
        return None

    def _combinable(self) -> list[Formula]:
        sizes = list(self._sizes.values())
        return list(dict.fromkeys(sizes[:4] + sizes[-RECENT:]))

    def _products(self) -> Iterator[Formula]:
        for count in (2, 3, 4):
            for factors in itertools.combinations_with_replacement(self._combinable(), count):
                yield functools.reduce(operator.mul, factors)

    def _linear(self, column: Column, rows: Sequence[int]) -> Iterator[Any]:
        """a·p + c, a·p + b·q + c and so on, which give the values in these rows."""
        for size in list(self._sizes.values()):
            yield _line(size, column, rows)
        wanted = np.array([column[row] for row in rows], float)
        for count in (2, 3):
            for terms in itertools.combinations(self._combinable(), count):
                matrix = np.array([*(x.values for x in terms), [1] * len(column)], float).T[rows]
                solution = np.linalg.lstsq(matrix, wanted, rcond=None)[0].round()
                if np.array_equal(matrix @ solution, wanted):
                    *factors, offset = map(int, solution)
                    yield sum(map(operator.mul, terms, factors), offset)

    def _clamped(self, column: Column) -> Iterator[Any]:
        """As the ends of a slice are."""
        for function, limit in (("minimum", max(column)), ("maximum", min(column))):
            rows = [row for row, value in enumerate(column) if value != limit]
            for guess in self._linear(column, rows):
                yield None if guess is None else applied(function, guess, limit)
            for p, q in itertools.combinations(self._combinable(), 2):
                yield applied(function, p, q)

    def _rounded(self, column: Column) -> Iterator[Any]:
        """unit·⌊(a·p + c) / k⌋ + b·p + d: a count of windows, a padded size or a remainder."""
        for size, slope in itertools.product(list(self._sizes.values()), (0, 1, -1)):
            rest = [value - slope * p for value, p in zip(column, size.values)]
            unit = math.gcd(*(value - rest[0] for value in rest))
            if unit and (quotient := self._quotient(size, [x // unit for x in rest], unit)):
                yield quotient[0] * unit + size * slope + rest[0] % unit

    def _quotient(self, size: Formula, wanted: Sequence[int], unit: int) -> list[Size]:
        """⌊(a·size + c) / k⌋, if there is one."""
        (first, low), *_, (last, high) = sorted(zip(size.values, wanted))
        slope = Fraction(high - low, last - first)
        if not slope:
            return []
        sign, near = (1 if slope > 0 else -1), round(1 / abs(slope))
        ratios = [slope.limit_denominator(most) for most in (4, 16, 100)]
        ratios += [Fraction(sign, k) for k in (unit, near, near - 1, near + 1) if k > 0]
        for a, k in (ratio.as_integer_ratio() for ratio in ratios):
            offsets = [value * k - a * p for value, p in zip(wanted, size.values)]
            if (spread := max(offsets) - min(offsets)) < k:
                if spread < k - 1:  # so more than one c fits
                    self.period = max(self.period, k)
                return [(size * a + max(offsets)) // k]
        return []

    def _halved(self, column: Column) -> Iterator[Any]:
        """⌊max(c - (p - 1) mod k, 0) / 2⌋: one side of the "same" padding of a strided window."""
        reaches = 2 * max(column), 2 * max(column) + 1
        for size, k, c in itertools.product(self._sizes.values(), STRIDES, reaches):
            if all(max(c - (p - 1) % k, 0) // 2 == x for p, x in zip(size.values, column)):
                yield applied("maximum", c - (size - 1) % k, 0) // 2

    def _wrapped(self, column: Column) -> Iterator[Any]:
        """c mod p, as the shift of a roll is."""
        for size in self._combinable():
            if min(size.values) > 0:
                largest, value = max(zip(size.values, column))
                yield from (applied("remainder", c, size) for c in (value, value - largest))

    def _float(self, column: Column) -> Formula | None:
        """±(a·p + c)^power, where p is a size, a logarithm, a ratio or a product of sizes."""
        if 0 in column or min(column) < 0 < max(column):
            powers, sign = [1.0], 1.0
        else:
            powers, sign = [1.0, -1.0, -0.5, 0.5], math.copysign(1.0, column[0])
        bases = {power: [(sign * x) ** (1 / power) for x in column] for power in powers}
        sizes = list(self._sizes.values())
        positive = [size for size in sizes if min(size.values) > 0]
        logs = (applied("log", size) for size in positive)
        ratios = (applied("divide", p, q) for p in (1, *self._combinable()) for q in positive)
        for term in itertools.chain(sizes, logs, self._products(), ratios):
            for power in powers if type(term) is Formula else ():
                if (base := _float_line(term, bases[power])) is not None:
                    result: Formula = base if power == 1 else applied("power", base, power)
                    return result if sign > 0 else result * sign
        return None


def _are_whole(column: Column) -> bool:
    return all(value.is_integer() and abs(value) < 2**53 for value in column)


def _line(size: Any, column: Column, rows: Sequence[int]) -> Any:
    """a·size + c in these rows, or None. If they leave `a` open, it is 1."""
    if type(size) is not Formula:
        return None
    xs, first = size.values, rows[0]
    other = next((row for row in rows if xs[row] != xs[first]), None)
    slope = 1 if other is None else (column[other] - column[first]) // (xs[other] - xs[first])
    offset = column[first] - slope * xs[first]
    if all(slope * xs[row] + offset == column[row] for row in rows):
        return size * slope + offset
    return None


def _float_line(term: Formula, wanted: Sequence[float]) -> Formula | None:
    """The same up to the rounding of float64."""
    (first, low), *_, (last, high) = sorted(zip(term.values, wanted))
    slope = (high - low) / (last - first)
    offset = 0 if math.isclose(low, slope * first, rel_tol=1e-12) else low - slope * first
    pairs = zip(term.values, wanted)
    if all(math.isclose(slope * x + offset, y, rel_tol=1e-10, abs_tol=1e-14) for x, y in pairs):
        result = term * slope + offset
        return result if type(result) is Formula else None
    return None
