"""Finds the formula of a number from its value in each trace.

A formula has at most a few free integers, and must give every one of the many values exactly.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from .formulas import Column, Formula, Size, applied

RECENT, INPUTS = 8, 4  # so many of the latest and the first sizes are combined with each other
MOST_DIVISOR = 2048
STRIDES = range(2, 513)


class Piecewise(NamedTuple):
    """A formula with steps or a bend. Others like it may fit the traces so far just as well.

    `is_open` means that others surely do, since the traces lack some remainders by its divisor.
    """

    formula: Formula
    is_open: bool = False


class Fitter:
    """Holds the sizes that are known at some step of a program, for the formulas of later ones."""

    def __init__(self) -> None:
        self._sizes: dict[Column, Formula] = {}
        self._floats: dict[Column, Formula] = {}
        self.piecewise: list[Piecewise] = []

    def scoped(self) -> "Fitter":
        """For the body of a loop, whose sizes are not known after it."""
        inner = Fitter()
        inner._sizes, inner._floats = self._sizes.copy(), self._floats.copy()
        inner.piecewise = self.piecewise
        return inner

    def measured(self, column: Column) -> Size:
        """The size of an axis of a result. It needs no formula, since the graph can look."""
        if len(set(column)) == 1:
            return int(column[0])
        return self._sizes.setdefault(column, Formula(column, operands=[len(self._sizes)]))

    def fitted(self, column: Column) -> float | Formula | None:
        """None if no formula gives these values."""
        first = column[0]
        if all(x == first for x in column) or all(x != x for x in column):
            constant: float = first
            return constant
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
        rows = range(len(column))
        guesses = itertools.chain(
            self._lines(column, rows),
            self._clamped(column, self._lines),
            self._rounded(column),
            self._sums(column, rows),
            (_line(product, column, rows) for product in self._products()),
            self._halved(column),
            self._wrapped(column),
            self._clamped(column, self._sums),
            self._extremes(),
        )
        for guess in guesses:
            formula = guess.formula if isinstance(guess, Piecewise) else guess
            if type(formula) is Formula and formula.values == column:
                if isinstance(guess, Piecewise):
                    self.piecewise.append(guess)
                return self._sizes.setdefault(column, formula)
        return None

    def _latest(self) -> list[Formula]:
        """A number is most likely computed from the size that came last."""
        return list(self._sizes.values())[::-1]

    def _combinable(self) -> list[Formula]:
        sizes = self._latest()
        return list(dict.fromkeys(sizes[:RECENT] + sizes[-INPUTS:]))

    def _products(self) -> Iterator[Formula]:
        for count in (2, 3, 4):
            for factors in itertools.combinations_with_replacement(self._combinable(), count):
                yield functools.reduce(operator.mul, factors)

    def _lines(self, column: Column, rows: Sequence[int]) -> Iterator[Any]:
        """a·p + c, which give the values in these rows."""
        return (_line(size, column, rows) for size in self._latest())

    def _sums(self, column: Column, rows: Sequence[int]) -> Iterator[Any]:
        """The same with two or three sizes."""
        wanted = np.array(column, float)[rows]
        arrays = {size: np.array(size.values, float)[rows] for size in self._combinable()}
        for count in (2, 3):
            for terms in itertools.combinations(arrays, count):
                matrix = np.stack([*map(arrays.__getitem__, terms), np.ones(len(rows))], 1)
                solution = np.linalg.lstsq(matrix, wanted, rcond=None)[0].round()
                if np.array_equal(matrix @ solution, wanted):
                    *factors, offset = map(int, solution)
                    yield sum(map(operator.mul, terms, factors), offset)

    def _clamped(
        self, column: Column, inside: Callable[[Column, Sequence[int]], Iterator[Any]]
    ) -> Iterator[Piecewise]:
        """As the ends of a slice are."""
        for function, limit in (("minimum", max(column)), ("maximum", min(column))):
            rows = [row for row, value in enumerate(column) if value != limit]
            for guess in inside(column, rows):
                if guess is not None:
                    yield Piecewise(applied(function, guess, limit))

    def _extremes(self) -> Iterator[Piecewise]:
        for p, q in itertools.combinations(self._combinable(), 2):
            yield from (Piecewise(applied(function, p, q)) for function in ("minimum", "maximum"))

    def _rounded(self, column: Column) -> Iterator[Piecewise]:
        """unit·⌊(a·p + c) / k⌋ + b·p + d: a count of windows, a padded size or a remainder."""
        for size, slope in itertools.product(self._latest(), (0, 1, -1)):
            rest = [value - slope * p for value, p in zip(column, size.values)]
            unit = math.gcd(*(value - rest[0] for value in rest))
            if unit and (found := _quotient(size, [x // unit for x in rest], unit)):
                yield found._replace(formula=found.formula * unit + size * slope + rest[0] % unit)

    def _halved(self, column: Column) -> Iterator[Piecewise]:
        """⌊max(c - (p - 1) mod k, 0) / 2⌋: one side of the "same" padding of a strided window."""
        reaches = 2 * max(column), 2 * max(column) + 1
        for size, k, c in itertools.product(self._latest(), STRIDES, reaches):
            if all(max(c - (p - 1) % k, 0) // 2 == x for p, x in zip(size.values, column)):
                yield Piecewise(applied("maximum", c - (size - 1) % k, 0) // 2)

    def _wrapped(self, column: Column) -> Iterator[Piecewise]:
        """c mod p, as the shift of a roll is."""
        for size in self._combinable():
            if min(size.values) > 0:
                largest, value = max(zip(size.values, column))
                for c in (value, value - largest):
                    yield Piecewise(applied("remainder", c, size))

    def _float(self, column: Column) -> Formula | None:
        """±(a·p + c)^power, where p is a size, a logarithm, a ratio or a product of sizes."""
        powers, sign = [1.0], (1.0 if max(column) > 0 else -1.0)
        if not min(column) < 0 < max(column):
            powers += [0.5] if 0 in column else [0.5, -0.5, -1.0]
        bases = {power: [(sign * x) ** (1 / power) for x in column] for power in powers}
        sizes = self._latest()
        positive = [size for size in sizes if min(size.values) > 0]
        logs = (applied("log", size) for size in positive)
        # Any other size is tried above the line only if it gives the first value, to save time.
        pairs = itertools.chain(
            itertools.product((1, *self._combinable()), positive),
            ((p, q) for p in sizes for q in positive if p.values[0] / q.values[0] == column[0]),
        )
        ratios = (applied("divide", p, q) for p, q in pairs)
        for term in itertools.chain(sizes, logs, self._products(), ratios):
            for power in powers if type(term) is Formula else ():
                if (base := _float_line(term, bases[power])) is not None:
                    result: Formula = base if power == 1 else applied("power", base, power)
                    return result if sign > 0 else result * sign
        return None


def _are_whole(column: Column) -> bool:
    return all(value.is_integer() and abs(value) < 2**53 for value in column)


def _quotient(size: Formula, wanted: Sequence[int], unit: int) -> Piecewise | None:
    """⌊(a·size + c) / k⌋, if that gives the `wanted` values."""
    (first, low), *_, (last, high) = sorted(zip(size.values, wanted))
    slope = Fraction(high - low, last - first)
    if not slope:
        return None
    sign, near = (1 if slope > 0 else -1), round(1 / abs(slope))
    ratios = [Fraction(sign, k) for k in (unit, near, near - 1, near + 1) if 0 < k <= MOST_DIVISOR]
    ratios += [slope.limit_denominator(most) for most in (4, 16, 100)]
    for a, k in (ratio.as_integer_ratio() for ratio in ratios):
        offsets = [value * k - a * p for value, p in zip(wanted, size.values)]
        if (spread := max(offsets) - min(offsets)) < k:
            gap = math.gcd(k, *(x - offsets[0] for x in offsets))  # between remainders that occur
            return Piecewise((size * a + max(offsets)) // k, is_open=spread < k - gap)
    return None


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
