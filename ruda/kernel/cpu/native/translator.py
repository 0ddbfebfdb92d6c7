"""Turns a kernel, which is a small subset of Python, into LLVM instructions.

At run time a kernel has 64-bit integers, `Vector`s, and lists of these. Any other value, and any
expression without such a value, is worked out during translation. So an `if` on a setting leaves no
trace, and a comprehension, or a `for` over anything but a `range`, is unrolled.

numba can compile the same text, but its type inference and its passes take four times as long as
everything here together, and a new model needs some thirty kernels.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import ir

from . import scalars
from .calls import Inlined, Intrinsic, Subroutine
from .vectors import I32, I64, Vector

Names = dict[str, Any]
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_RESULT = "the result"  # among a function's names


class _Arrival(NamedTuple):
    """One way to reach a point where paths meet."""

    block: Any
    names: Names


def translate(kernel: Callable[..., None], symbol: str) -> Any:
    """An LLVM module with `kernel(args, arrays, task)` as `symbol`.

    It keeps numba's calling convention: two pointers, for a result and an error, come first.
    """
    module, unused = ir.Module(), I64.as_pointer()
    function = ir.Function(module, ir.FunctionType(I32, [unused, unused, I64, I64, I64]), symbol)
    builder = _start(function)
    _Body(builder, kernel, function.args[2:], {}, {}).result()
    builder.ret(I32(0))
    return module


def _start(function: Any) -> Any:
    function.attributes.add("nounwind")
    return ir.IRBuilder(function.append_basic_block())


@functools.cache
def _read(path: str) -> str:
    return Path(path).read_text("utf-8")


@functools.lru_cache(maxsize=32)
def _definitions(source: str) -> dict[int, ast.FunctionDef]:
    """By the line that Python gives as a function's first."""
    functions = [x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.FunctionDef)]
    return {x.decorator_list[0].lineno if x.decorator_list else x.lineno: x for x in functions}


def _assigned(statements: Sequence[ast.AST]) -> dict[str, None]:
    found = (x for statement in statements for x in ast.walk(statement))
    targets = (x for x in found if isinstance(getattr(x, "ctx", None), ast.Store))
    names = (x.value if isinstance(x, ast.Subscript) else x for x in targets)
    return dict.fromkeys(x.id for x in names if isinstance(x, ast.Name))


class _Body:
    """One call of a Python function, written out at the builder's place."""

    def __init__(
        self,
        builder: Any,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Names,
        subroutines: dict[Any, Any],
    ) -> None:
        self.builder, self._subroutines = builder, subroutines
        code, cells = function.__code__, function.__closure__ or ()
        closure = {name: cell.cell_contents for name, cell in zip(code.co_freevars, cells)}
        self._outer = {**vars(builtins), **function.__globals__, **closure}
        source = self._outer.get("__source__") or _read(code.co_filename)
        self._definition = _definitions(source)[code.co_firstlineno]
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        self.names: Names = dict(bound.arguments)
        self._is_reachable = True
        self._exits: dict[type, list[_Arrival]] = {ast.Return: []}

    def result(self) -> Any:
        self._run(self._definition.body)
        returns = self._exits[ast.Return]
        self._leave(returns)
        self._meet([_Arrival(block, {_RESULT: names.get(_RESULT)}) for block, names in returns])
        return self.names[_RESULT]

    # Paths

    def _leave(self, arrivals: list[_Arrival]) -> None:
        if self._is_reachable:
            arrivals.append(_Arrival(self.builder.block, self.names))
        self._is_reachable = False

    def _enter(self, block: Any, names: Names) -> None:
        self.builder.position_at_end(block)
        self.names, self._is_reachable = dict(names), True

    def _meet(self, arrivals: list[_Arrival]) -> None:
        """Go on where these paths join, with the names that all of them have."""
        if len(arrivals) == 1:
            self._enter(*arrivals[0])
        if len(arrivals) < 2:
            return
        joint, names = self.builder.append_basic_block(), {}
        self.builder.position_at_end(joint)
        for name, first in arrivals[0].names.items():
            if all(name in arrival.names for arrival in arrivals):
                values = [arrival.names[name] for arrival in arrivals]
                names[name] = first
                if any(value is not first for value in values):
                    names[name] = self._phi(first)
                    for arrival, value in zip(arrivals, values):
                        _add_incoming(names[name], value, arrival.block)
        for arrival in arrivals:
            ir.IRBuilder(arrival.block).branch(joint)
        self._enter(joint, names)

    def _phi(self, like: Any) -> Any:
        if isinstance(like, list | tuple):
            return [self._phi(item) for item in like]
        if isinstance(like, Vector):
            return like.like(self.builder.phi(like.value.type))
        return self.builder.phi(I64) if isinstance(like, int | ir.Value) else like

    def _branch(self, condition: Any) -> tuple[Any, Any]:
        blocks = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(scalars.truth(self.builder, condition), *blocks)
        return blocks

    def _either(self, condition: Any, *actions: Callable[[], None]) -> None:
        if not isinstance(condition, ir.Value):
            return actions[0 if condition else 1]()
        names, ends = self.names, list[_Arrival]()
        for block, action in zip(self._branch(condition), actions):
            self._enter(block, names)
            action()
            self._leave(ends)
        return self._meet(ends)

    def _loop(
        self,
        changing: Sequence[str],
        test: Callable[[], Any],
        body: Callable[[], None],
        advance: Callable[[], None],
    ) -> None:
        before, header = self.builder.block, self.builder.append_basic_block()
        self.builder.branch(header)
        self._enter(header, self.names)
        phis = {name: self._phi(self.names[name]) for name in changing if name in self.names}
        for name, phi in phis.items():
            _add_incoming(phi, self.names[name], before)
        self.names |= phis
        outer, ends = self._exits, list[_Arrival]()
        self._exits = outer | {ast.Break: ends, ast.Continue: []}
        self._either(test(), body, lambda: self._leave(ends))
        self._leave(self._exits[ast.Continue])
        self._meet(self._exits[ast.Continue])
        if self._is_reachable:
            advance()
            for name, phi in phis.items():
                _add_incoming(phi, self.names[name], self.builder.block)
            self.builder.branch(header)
        self._exits, self._is_reachable = outer, False
        self._meet(ends)

    # Statements

    def _run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self._is_reachable:
                self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value):
                self._value(value)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, op, value):
                self._assign(target, self._operate(op, self._value(target), self._value(value)))
            case ast.If(test, body, other):
                self._either(self._value(test), lambda: self._run(body), lambda: self._run(other))
            case ast.While(test, body, []):
                run = functools.partial(self._run, body)
                self._loop([*_assigned(body)], lambda: self._value(test), run, lambda: None)
            case ast.For(target, ast.Call(ast.Name("range"), limits), body, []):
                self._count(target, [self._value(limit) for limit in limits], body)
            case ast.For(target, items, body, []):
                for item in self._value(items):
                    self._assign(target, item)
                    self._run(body)
            case ast.Return(value):
                self.names[_RESULT] = value and self._value(value)
                self._leave(self._exits[ast.Return])
            case ast.Break() | ast.Continue():
                self._leave(self._exits[type(node)])
            case _:
                raise SyntaxError(f"a kernel cannot contain {ast.unparse(node)}")

    def _count(self, target: ast.expr, limits: list[Any], body: list[ast.stmt]) -> None:
        """A loop over a `range` that counts upwards."""
        start, stop, step = [0, *limits, 1] if len(limits) == 1 else [*limits, 1][:3]
        if isinstance(step, int) and step <= 0:
            raise SyntaxError("a kernel's range must count upwards")
        counter = f"the counter of line {target.lineno}"
        self.names[counter] = start

        def run() -> None:
            self._assign(target, self.names[counter])
            self._run(body)

        def advance() -> None:
            self.names[counter] = self._operate(ast.Add(), self.names[counter], step)

        changing = [counter, *_assigned([target, *body])]
        self._loop(
            changing, lambda: self._operate(ast.Lt(), self.names[counter], stop), run, advance
        )

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.names[name] = value
            case ast.Tuple(parts):
                for part, item in zip(parts, value, strict=True):
                    self._assign(part, item)
            case ast.Subscript(ast.Name(name), index):
                self.names[name] = list(self.names[name])  # another path may hold the old one
                self.names[name][self._value(index)] = value
            case _:
                raise SyntaxError(f"a kernel cannot assign to {ast.unparse(target)}")

    # Expressions

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self.names[name] if name in self.names else self._outer[name]
            case ast.Constant(value):
                return value
            case ast.Call(function, args, keywords):
                named = {str(keyword.arg): self._value(keyword.value) for keyword in keywords}
                return self._call(self._value(function), self._values(args), named)
            case ast.BinOp(left, op, right):
                return self._operate(op, self._value(left), self._value(right))
            case ast.Compare(left, [comparison], [right]):
                return self._operate(comparison, self._value(left), self._value(right))
            case ast.Compare(left, [comparison, *others], [middle, *rest]):
                pairs = ast.Compare(left, [comparison], [middle]), ast.Compare(middle, others, rest)
                return self._value(ast.BoolOp(ast.And(), [*pairs]))
            case ast.UnaryOp(sign, operand):
                return self._operate(sign, self._value(operand))
            case ast.Tuple(items) | ast.List(items):
                return self._values(items)
            case ast.Attribute(owner, name):
                return getattr(self._value(owner), name)
            case ast.Subscript(items, index):
                return self._value(items)[self._value(index)]
            case ast.IfExp(test, if_true, if_false):
                return self._choice(self._value(test), if_true, if_false)
            case ast.BoolOp(logic, [left, *rest]):
                first, right = self._value(left), ast.BoolOp(logic, rest) if rest[1:] else rest[0]
                pair = (right, ast.Constant(first))
                return self._choice(first, *(pair if type(logic) is ast.And else pair[::-1]))
            case ast.ListComp(item, loops):
                names = dict(self.names)
                results = [self._value(item) for _ in self._each(loops)]
                self.names = names
                return results
        raise SyntaxError(f"a kernel cannot contain {ast.unparse(node)}")

    def _values(self, nodes: Sequence[ast.expr]) -> list[Any]:
        groups = (
            self._value(x.value) if type(x) is ast.Starred else [self._value(x)] for x in nodes
        )
        return [value for group in groups for value in group]

    def _each(self, loops: Sequence[ast.comprehension]) -> Iterator[None]:
        for item in self._value(loops[0].iter):
            self._assign(loops[0].target, item)
            yield from self._each(loops[1:]) if loops[1:] else [None]

    def _choice(self, condition: Any, *branches: ast.expr) -> Any:
        def choose(branch: ast.expr) -> None:
            value = self._value(branch)
            self.names[_RESULT] = value

        self._either(condition, *(functools.partial(choose, branch) for branch in branches))
        return self.names.pop(_RESULT)

    def _operate(self, op: ast.AST, *operands: Any) -> Any:
        function = _OPERATORS[type(op)]
        is_scalar = any(isinstance(operand, ir.Value) for operand in operands)
        if is_scalar and not isinstance(op, ast.Is | ast.IsNot):
            return scalars.operate(self.builder, function, *operands)
        return function(*operands)

    def _call(self, function: Any, args: list[Any], kwargs: Names) -> Any:
        if isinstance(function, Intrinsic):
            return function.emit(self.builder, *map(scalars.lifted, args))
        if isinstance(function, Inlined):
            return _Body(self.builder, function.body, args, kwargs, self._subroutines).result()
        if isinstance(function, Subroutine):
            callee = self._subroutine(function, len(args), kwargs)
            return self.builder.call(callee, [scalars.lifted(arg) for arg in args])
        if function in (min, max) and any(isinstance(arg, ir.Value) for arg in args):
            return functools.reduce(
                functools.partial(scalars.operate, self.builder, function), args
            )
        return function(*args, **kwargs)

    def _subroutine(self, function: Subroutine[...], count: int, settings: Names) -> Any:
        key, module = (function, *settings.items()), self.builder.module
        if key not in self._subroutines:
            name = module.get_unique_name(function.body.__name__)
            callee = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * count), name)
            callee.linkage, self._subroutines[key] = "internal", callee
            callee.attributes.add("noinline")
            builder = _start(callee)
            _Body(builder, function.body, callee.args, settings, self._subroutines).result()
            builder.ret_void()
        return self._subroutines[key]


def _add_incoming(phi: Any, value: Any, block: Any) -> None:
    if isinstance(phi, list):
        for part, item in zip(phi, value, strict=True):
            _add_incoming(part, item, block)
    elif isinstance(phi, Vector):
        phi.value.add_incoming(value.value, block)
    elif isinstance(phi, ir.Value):
        phi.add_incoming(scalars.lifted(value), block)
    elif phi != value:
        raise TypeError(f"a kernel cannot choose between {phi!r} and {value!r} at run time")
