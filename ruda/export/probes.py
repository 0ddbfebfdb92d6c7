"""Traces a module at many sizes of its dynamic axes."""

import itertools
import math
from collections.abc import Iterable
from random import Random
from typing import NamedTuple

from . import hints
from .constants import UNNAMED
from .errors import ExportError, refusal
from .operators import check_exportable
from .program import Constant, Program, Step, first_difference, split
from .subject import Sizes, Subject, Trace
from .tracer import TooManySteps

SMALL = range(1, 21)
LARGE = 100, 257, 1000, 4099, 30_011, 65_536, 1_000_003  # they cost a trace no more
JOINT = 24  # so many probes change all axes at once
MOST_CORNER_AXES = 4  # so many are tried in every combination of small, usual and large
MOST_NEW_PATHS = 8  # in a row, before the module is taken to have a path for every size


class Path(NamedTuple):
    """What traces have in common if they differ only in numbers."""

    structure: Program
    output_names: tuple[str, ...]


class Probes:
    """`paths` has the numbers of each trace, by path and by the sizes that led there.

    Sizes at which the module raises are left out: the graph need not work where it does not.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.paths: dict[Path, dict[Sizes, list[float]]] = {}
        self._outcomes: dict[Sizes, Path | Exception] = {}
        self._special: set[Sizes] = set()  # tried just because they may have a path of their own
        self._hints = hints.Hints(hints.settings_of(subject.module))
        with hints.watching(self._hints):
            trace = subject.trace(subject.example)
        check_exportable(trace.program)
        self._example = trace.program
        self._most_steps = 20 * trace.length + 20_000
        self._base = subject.example
        self._add(subject.example, trace)
        self._check_repeats(trace)

    def _add(self, sizes: Sizes, trace: Trace) -> None:
        structure, numbers = split(trace.program)
        path = Path(structure, trace.output_names)
        self.paths.setdefault(path, {})[sizes] = numbers
        self._outcomes[sizes] = next(known for known in self.paths if known == path)

    def _check_repeats(self, first: Trace) -> None:
        again = self._subject.trace(self._subject.example)
        (one, numbers), (other, others) = split(first.program), split(again.program)
        if one != other or repr(numbers) != repr(others):  # as text, NaN equals itself
            steps = first_difference(first.program, again.program)
            raise refusal(
                "the module computes something else in each call, as with NumPy's random numbers "
                "or a counter",
                "pass what changes as an input",
                steps[0].line if steps else "",
            )

    def _works_at(self, sizes: Sizes) -> bool:
        if sizes not in self._outcomes:
            try:
                self._add(sizes, self._subject.trace(sizes, self._most_steps))
            except TooManySteps as stop:
                raise self._loop_error(self._subject.describe(sizes), str(stop)) from None
            except ExportError:
                raise
            except Exception as error:
                self._outcomes[sizes] = error.with_traceback(None)
        return isinstance(self._outcomes[sizes], Path)

    def _along(self, axis: int, size: int) -> Sizes:
        return (*self._base[:axis], size, *self._base[axis + 1 :])

    def explore(self) -> None:
        axes = range(len(self._base))
        for axis in axes:
            self._choose_base(axis)
        shapes = (form.shape for step in self._example.steps for form in step.results)
        self._hints.sizes.update(itertools.chain.from_iterable(shapes))
        working = [self._sweep(axis, self._candidates(axis)) for axis in axes]
        for axis in axes:
            self._check_varies(axis, working[axis])
        if len(axes) > 1:
            draws = Random(0)
            for _ in range(JOINT):
                self._works_at(tuple(map(draws.choice, working)))
            for size in (1, 2, *self._base):
                self._works_at((size,) * len(axes))
            corners = [(1, size, sizes[-1]) for size, sizes in zip(self._base, working)]
            for sizes in itertools.product(*corners[:MOST_CORNER_AXES]):
                self._works_at((*sizes, *self._base[MOST_CORNER_AXES:]))
            self._try_shapes()

    def _try_shapes(self) -> None:
        """Several axes at once at sizes that the module knows, as for the image size at which
        its table of positions needs no resizing."""
        for shape in sorted(self._hints.shapes):
            parts = (itertools.combinations(shape, count) for count in range(2, len(shape) + 1))
            for part in itertools.chain.from_iterable(parts):
                for start in range(len(self._base) - len(part) + 1):
                    sizes = (*self._base[:start], *part, *self._base[start + len(part) :])
                    if max(part) < LARGE[-1] and sizes not in self._outcomes:
                        self._special.add(sizes)
                        self._works_at(sizes)

    def fill_in(self, axis: int, count: int) -> None:
        """Try `count` sizes of an axis in a row, from its least, and some larger ones at random."""
        draws, start = Random(count), min(sizes[axis] for x in self.paths.values() for sizes in x)
        larger = [round(count * 2 ** draws.uniform(0, 8)) for _ in range(count // 4)]
        self._sweep(axis, [*range(start, start + count), *larger])

    def _choose_base(self, axis: int) -> None:
        """The size that the axis keeps while others change. It is not 1 and not that of another
        axis, since a module often takes a path of its own for those."""
        own = self._base[axis]
        for size in (own, own + 1, own + 2, 2 * own, 3 * own, *SMALL):
            is_plain = size > 1 and self._along(axis, size).count(size) == 1
            if is_plain and self._works_at(self._along(axis, size)):
                self._base = self._along(axis, size)
                return

    def _candidates(self, axis: int) -> list[int]:
        own = self._subject.example[axis]
        multiples = [own * factor for factor in (1, 2, 3, 5, 16, 1024)]
        steps = [own + step for step in (-1, 1, 16, 32, 1024)]
        named = [size + step for size in self._hints.sizes for step in (0, 1) if size < LARGE[-1]]
        return sorted({*SMALL, *LARGE, *multiples, *steps, *named} - {0})

    def _sweep(self, axis: int, candidates: Iterable[int]) -> list[int]:
        """Those at which the module works."""
        working, new_paths = [], 0
        for size in candidates:
            sizes, known = self._along(axis, size), len(self.paths)
            is_fresh = sizes not in self._outcomes
            if not self._works_at(sizes):
                continue
            working.append(size)
            if is_fresh:
                new_paths = new_paths + 1 if len(self.paths) > known else 0
            if new_paths == MOST_NEW_PATHS:
                raise self._unsteady_error(self._subject.axes[axis])
        return working

    def _check_varies(self, axis: int, working: list[int]) -> None:
        if set(working) <= {1, self._base[axis]}:
            sizes = self._along(axis, self._base[axis] + 1)
            self._works_at(sizes)
            error = self._outcomes[sizes]
            if isinstance(error, Exception):
                raise refusal(
                    f"the axis {self._subject.axes[axis]!r} cannot change, since the module raises "
                    f"at other sizes. With {self._subject.describe(sizes)}: {error}",
                    "give axes that must be equal the same name, or leave it out of dynamic_axes",
                ) from error

    def general_path(self) -> Path:
        """That of the largest sizes, since only small ones can be checked by running the graph."""
        found = [(sizes, path) for sizes, path in self._outcomes.items() if isinstance(path, Path)]
        found.sort(key=lambda pair: math.prod(pair[0]))
        largest = [path for sizes, path in found if sizes not in self._special][-7:]
        path = max(largest, key=largest.count)
        for at, name in enumerate(self._subject.axes):
            if len({sizes[at] for sizes in self.paths[path]}) < 2:
                raise self._unsteady_error(name)
        return path

    def _unsteady_error(self, name: str) -> ExportError:
        *_, one, other = self.paths
        steps = first_difference(one.structure, other.structure)
        if steps and steps[0].op is steps[1].op and all(map(_has_unnamed_constant, steps)):
            return refusal(
                f"the module uses a constant that depends on {name!r}, and comes from an array, a "
                "list or a tensor outside the module",
                "compute it from Tensor.arange, slice it from a tensor in a field, or leave that "
                "axis out of dynamic_axes",
                steps[0].line,
            )
        return self._loop_error(f"each size of {name!r}", steps[0].line if steps else "")

    def _loop_error(self, sizes: str, line: str) -> ExportError:
        return refusal(
            f"the module applies other ops for {sizes}, as a Python loop over that axis does",
            "use ruda.scan or ops on the whole axis, or leave it out of dynamic_axes",
            line,
        )


def _has_unnamed_constant(step: Step) -> bool:
    return any(type(x) is Constant and x.name.startswith(UNNAMED) for x in step.inputs)
