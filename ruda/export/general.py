"""From traces at many sizes to one program, whose numbers are formulas of the dynamic axes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .errors import refusal
from .fitting import Fitter
from .formulas import Column
from .probes import Probes
from .program import Form, Program, Step, map_leaves
from .subject import Sizes, Subject

FILLED_IN = 256, 512, 1024, 2048, 4096  # the sizes in a row that each round has tried


class General(NamedTuple):
    """`program` gives the very ops of the module at all sizes that were tried, but for `others`.
    Those come in one list for each path that the module takes."""

    program: Program
    output_names: tuple[str, ...]
    others: list[list[Sizes]]


def generalized(subject: Subject, probes: Probes) -> General:
    """A piecewise formula counts only once it has held at many sizes that it was not fitted to."""
    general, merger = _attempt(subject, probes)
    if not merger.fitter.piecewise:
        return general
    for count in FILLED_IN:
        before = merger.keys()
        for axis in merger.piecewise_axes():
            probes.fill_in(axis, count)
        general, merger = _attempt(subject, probes)
        is_open = count < FILLED_IN[-1] and any(x.is_open for x in merger.fitter.piecewise)
        if merger.keys() == before and not is_open:
            return general
    names = ", ".join(repr(subject.axes[axis]) for axis in merger.piecewise_axes())
    raise refusal(
        f"the module rounds sizes that depend on {names} in a way for which no formula held",
        "leave such an axis out of dynamic_axes",
    )


def _attempt(subject: Subject, probes: Probes) -> tuple[General, "_Merger"]:
    path = probes.general_path()
    others = [list(found) for other, found in probes.paths.items() if other is not path]
    merger = _Merger(subject, probes.paths[path])
    return General(merger.program(path.structure), path.output_names, others), merger


class _Merger:
    """Fills the numbers into a structure, in the order in which `split` took them out."""

    def __init__(self, subject: Subject, traces: Mapping[Sizes, Sequence[float]]) -> None:
        self._subject, self._sizes = subject, list(traces)
        self._columns: Iterator[Column] = zip(*traces.values())
        self.fitter = Fitter()

    def program(self, structure: Program) -> Program:
        inputs = self._forms(structure.inputs)
        return Program(inputs, tuple(map(self._step, structure.steps)), structure.outputs)

    def keys(self) -> list[int]:
        return [x.formula.key for x in self.fitter.piecewise]

    def piecewise_axes(self) -> list[int]:
        """Those along which such a formula changes while the others stay."""
        rows = list(zip(*(x.formula.values for x in self.fitter.piecewise)))

        def matters(axis: int) -> bool:
            others = [sizes[:axis] + sizes[axis + 1 :] for sizes in self._sizes]
            return len(set(zip(others, rows))) > len(set(others))

        return list(filter(matters, range(len(self._subject.axes))))

    def _forms(self, forms: Sequence[Form]) -> tuple[Form, ...]:
        measured: tuple[Form, ...] = map_leaves(
            lambda leaf: self.fitter.measured(next(self._columns)) if leaf is int else leaf, forms
        )
        return measured

    def _step(self, step: Step) -> Step:
        def filled(leaf: Any) -> Any:
            return self._fitted(step) if leaf is int or leaf is float else leaf

        inputs = map_leaves(filled, step.inputs)
        attrs = tuple(
            (name, self._body(value) if type(value) is Program else map_leaves(filled, value))
            for name, value in step.attrs
        )
        return step._replace(inputs=inputs, attrs=attrs, results=self._forms(step.results))

    def _body(self, structure: Program) -> Program:
        outer, self.fitter = self.fitter, self.fitter.scoped()
        body = self.program(structure)
        self.fitter = outer
        return body

    def _fitted(self, step: Step) -> Any:
        column = next(self._columns)
        if (number := self.fitter.fitted(column)) is not None:
            return number
        firsts: dict[float, Sizes] = {}
        for sizes, value in sorted(zip(self._sizes, column)):
            firsts.setdefault(value, sizes)
        cases = [f"{x:g} with {self._subject.describe(at)}" for x, at in list(firsts.items())[:3]]
        raise refusal(
            f"{step.op.name} gets a number that depends on the dynamic axes in a way for which no "
            f"formula was found: it is {' and '.join(cases)}",
            "compute it with tensors, from Tensor(size, backend), or leave the axis out of "
            "dynamic_axes",
            step.line,
        )
