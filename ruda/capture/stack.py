"""A copy of the top of a frame's stack, which tells from which objects an instruction reads.

Python shows a trace function each instruction, but not its operands. So the instructions that load
variables, attributes and items are repeated here, without running any of the user's code. Any other
instruction *uses* its operands (see `reads`) and has an unknown result. So one that is not listed
here, as in a later Python, costs needless guards and never a missed one.
"""

from __future__ import annotations

import dis
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from ..tensor.tracing import CaptureError
from . import origins
from .lookup import UNKNOWN, Lookup, Operand
from .places import ABSENT, DictItem, Place
from .snapshots import PLAIN_KINDS
from .trace import Scalar

_NULL = Operand(object())  # what Python pushes beside a callable that is not a method
_SUMS = ("+", "+=", "-", "-=")
_ONE_RESULT = (
    *("BINARY_", "BUILD_", "UNARY_", "FORMAT_", "LIST_", "DICT_", "SET_FUNCTION_ATTRIBUTE"),
    *("CALL_INTRINSIC_", "CALL_FUNCTION_EX", "COMPARE_OP", "CONVERT_VALUE", "TO_BOOL", "GET_ITER"),
    "MAKE_FUNCTION",
)
_NO_EFFECT = (
    *("NOP", "RESUME", "PRECALL", "KW_NAMES", "NOT_TAKEN", "JUMP_FORWARD", "JUMP_BACKWARD"),
    *("MAKE_CELL", "COPY_FREE_VARS", "DELETE_FAST"),
)


class Instruction(NamedTuple):
    handler: Callable[[Stack, Instruction], None]
    name: str
    value: Any  # its argument: a name, a constant or a count
    text: str
    effect: int  # on the depth of the stack


@functools.lru_cache(maxsize=4096)
def _instructions(code: types.CodeType, _identity: int) -> dict[int, Instruction]:
    """By offset. Python may announce an instruction at the offset of a prefix, or at both."""
    found: dict[int, Instruction] = {}
    offsets = []
    for given in dis.get_instructions(code):
        offsets.append(given.offset)
        if given.opname != "EXTENDED_ARG":
            effect = dis.stack_effect(given.opcode, given.arg)
            parts = (_handler(given), given.opname, given.argval, given.argrepr, effect)
            found |= dict.fromkeys(offsets, Instruction(*parts))
            offsets = []
    return found


def _handler(given: dis.Instruction) -> Callable[[Stack, Instruction], None]:
    name = given.opname.replace("_BORROW", "")
    if name in _HANDLERS:
        return _HANDLERS[name]
    if name.startswith("POP_JUMP_"):
        return Stack._pop_unused if name.endswith("NONE") else Stack._pop_used
    if name.startswith(_ONE_RESULT):
        return Stack._compute
    has_variable = given.opcode in dis.haslocal or given.opcode in dis.hasfree
    return Stack._any_with_variable if has_variable else Stack._any


class Stack:
    """Below the operands that it holds, the real stack has unknown ones that were used already."""

    def __init__(self, lookup: Lookup, frame: types.FrameType, is_library: bool) -> None:
        self.lookup, self.reads, self.frame = lookup, lookup.reads, frame
        # A library's state may be shared with other threads, so its writes are never taken back.
        self._is_library = is_library
        self._instructions = _instructions(frame.f_code, id(frame.f_code))
        self._operands: list[Operand] = []
        self._latest: Instruction | None = None

    def step(self) -> None:
        """The frame is about to run an instruction."""
        instruction = self._instructions[self.frame.f_lasti]
        if instruction is not self._latest:
            self._latest = instruction
            instruction.handler(self, instruction)

    def forget(self) -> None:
        self._use(self._pop(len(self._operands)))
        self._latest = None

    def _pop(self, count: int) -> list[Operand]:
        kept = max(len(self._operands) - count, 0)
        popped, self._operands[kept:] = self._operands[kept:], []
        return [UNKNOWN] * (count - len(popped)) + popped

    def _push(self, operand: Operand, nulls: int = 0) -> None:
        self._operands += [_NULL] * nulls + [operand]  # a call takes them in either order

    def _use(self, operands: list[Operand]) -> None:
        for operand in operands:
            self.lookup.use(operand)

    # Instructions in general

    def _nothing(self, instruction: Instruction) -> None:
        pass

    def _any(self, instruction: Instruction) -> None:
        self._use(self._pop(len(self._operands)))
        if instruction.name == "MATCH_CLASS":
            self.reads.reflect()
        elif "ATTR" in instruction.name:
            self.reads.read_name(instruction.value)

    def _any_with_variable(self, instruction: Instruction) -> None:
        self._any(instruction)
        if instruction.name != "LOAD_FAST_AND_CLEAR":  # which only sets a variable aside
            names = instruction.value if type(instruction.value) is tuple else [instruction.value]
            self._use([self._variable(name) for name in names])

    def _compute(self, instruction: Instruction) -> None:
        self._use(self._pop(1 - instruction.effect))
        self._push(UNKNOWN)

    def _pop_used(self, instruction: Instruction) -> None:
        self._use(self._pop(1))

    def _pop_unused(self, instruction: Instruction) -> None:
        self.lookup.settle(*self._pop(1))

    def _identical(self, instruction: Instruction) -> None:
        values = list(map(self.lookup.settle, self._pop(2)))
        if not any(issubclass(type(value), PLAIN_KINDS) for value in values):
            self.reads.compare(values)
        self._push(UNKNOWN)

    def _constant(self, instruction: Instruction) -> None:
        self._push(Operand(instruction.value))

    def _null(self, instruction: Instruction) -> None:
        self._push(_NULL)

    def _cell_itself(self, instruction: Instruction) -> None:
        self._push(UNKNOWN)

    def _copy(self, instruction: Instruction) -> None:
        operands = self._pop(instruction.value)
        self._operands += [*operands, operands[0]]

    def _swap(self, instruction: Instruction) -> None:
        first, *middle, last = self._pop(instruction.value)
        self._operands += [last, *middle, first]

    # Variables

    def _variable(self, name: str) -> Operand:
        value = self.frame.f_locals.get(name, ABSENT)
        is_free = name in self.frame.f_code.co_freevars
        cells = self.reads.cells(name, value) if is_free else []
        if len(cells) == 1:
            return self.lookup.load(cells[0])
        for cell in cells:
            self.reads.read(cell)
        return UNKNOWN if value is ABSENT else Operand(value)

    def _load_local(self, instruction: Instruction) -> None:
        """One instruction may store or load two variables, and load the one that it has stored."""
        code, stored = self.frame.f_code, {}
        names = instruction.value if type(instruction.value) is tuple else [instruction.value]
        verbs = [word for word in instruction.name.split("_") if word in ("LOAD", "STORE")]
        for verb, name in zip(verbs, names):
            if verb == "STORE":
                stored[name] = Operand(self.lookup.settle(*self._pop(1)))
            elif name in code.co_freevars:  # the cell itself, for a closure
                self._push(UNKNOWN)
            else:
                self._push(stored.get(name) or self._variable(name))

    def _load_cell(self, instruction: Instruction) -> None:
        self._push(self._variable(instruction.value))

    def _store_cell(self, instruction: Instruction) -> None:
        name, (operand,) = instruction.value, self._stored(instruction)
        is_free = name in self.frame.f_code.co_freevars
        cells = self.reads.cells(name, self.frame.f_locals.get(name, ABSENT)) if is_free else []
        if len(cells) == 1:
            self._store(cells[0], operand)
            return
        self.lookup.settle(operand)
        for cell in cells:
            self.reads.read(cell)

    def _global(self, name: str) -> Place:
        scope: Any = self.frame.f_globals
        return DictItem(scope, name, name)

    def _load_global(self, instruction: Instruction) -> None:
        name = instruction.value
        if instruction.name == "LOAD_NAME" and self.frame.f_locals is not self.frame.f_globals:
            operand = self._variable(name)  # in the body of a class, or under `eval`
            if operand is not UNKNOWN:
                self._push(operand)
                return
        operand = self.lookup.load(self._global(name))
        if operand.value is ABSENT:
            operand = Operand(self.frame.f_builtins.get(name, UNKNOWN.value))
        self._push(operand, instruction.effect - 1)

    def _store_global(self, instruction: Instruction) -> None:
        self._store(self._global(instruction.value), *self._stored(instruction))

    def _import(self, instruction: Instruction) -> None:
        level, names = (operand.value for operand in self._pop(2))
        name = instruction.value if names else instruction.value.partition(".")[0]
        if type(level) is int and level:
            package = str(self.frame.f_globals.get("__package__")).rsplit(".", level - 1)[0]
            name = f"{package}.{name}".rstrip(".")
        if name not in sys.modules:
            self.reads.use_once(f"it imports {name}")
        self._push(Operand(sys.modules.get(name, UNKNOWN.value)))

    def _import_from(self, instruction: Instruction) -> None:
        (module,) = self._pop(1)
        self._operands += [module, self.lookup.attribute(module, instruction.value)]

    # Attributes and items

    def _load_attribute(self, instruction: Instruction) -> None:
        (owner,) = self._pop(1)
        self._push(self.lookup.attribute(owner, instruction.value), instruction.effect)

    def _store_attribute(self, instruction: Instruction) -> None:
        (owner,) = self._pop(1)
        place = self.lookup.attribute_to_store(owner, instruction.value)
        self._store(place, *self._stored(instruction))

    def _load_item(self, instruction: Instruction) -> None:
        self._push(self.lookup.item(*self._pop(2)))

    def _store_item(self, instruction: Instruction) -> None:
        container, key = self._pop(2)
        place = self.lookup.item_to_store(container, key, instruction.name.startswith("DELETE"))
        self._store(place, *self._stored(instruction))

    def _contains(self, instruction: Instruction) -> None:
        key, container = self._pop(2)
        if type(container.value) is dict:
            self.lookup.settle(self.lookup.item(container, key))
        else:
            self._use([key, container])
            if type(container.value) in (list, tuple) and self.reads.is_outside(container.value):
                self.reads.compare(container.value)
        self._push(UNKNOWN)

    def _stored(self, instruction: Instruction) -> list[Operand]:
        return [Operand(ABSENT)] if instruction.name.startswith("DELETE") else self._pop(1)

    def _store(self, place: Place | None, operand: Operand) -> None:
        writes = self.reads.writes
        if place is not None and not self._is_library and operand.counts(place):
            writes.count(place)
            return
        self.lookup.use(operand)
        if place is not None and (self._is_library or operand.value is ABSENT):
            self.reads.read(place)
        if place is not None and not self._is_library:
            writes.assign(place)

    def _binary(self, instruction: Instruction) -> None:
        if instruction.text == "[]":
            self._load_item(instruction)
            return
        left, right = self._pop(2)
        if left.source is not None and instruction.text in _SUMS:
            self._use([right])
            self._push(Operand(UNKNOWN.value, left.source))
        else:
            self._use([left, right])
            self._push(UNKNOWN)

    # Calls

    def _call(self, instruction: Instruction) -> None:
        has_names = instruction.name == "CALL_KW"
        operands = self._pop(instruction.value + 2 + has_names)
        callee, *args = [x for x in operands[: len(operands) - has_names] if x is not _NULL]
        function = callee.value
        if args and any(function is x for x in (__import__, importlib.import_module)):
            self._use([*args, Operand(sys.modules.get(str(args[0].value)))])
            self._push(UNKNOWN)
        elif origins.is_watched(function) and not _packs_arguments(function):
            for operand in args:  # its own frame shows what becomes of them
                self.lookup.settle(operand)
            self._use([callee])
            self._push(UNKNOWN)
        elif function is type and len(args) == 1 and type(args[0].value) is Scalar:
            raise CaptureError(
                "a float argument is an input of the plan, so type() does not give float while "
                "tracing. Use isinstance"
            )
        elif not args and any(function is x for x in (globals, locals, vars, super)):
            self._push(self._scope(function))
        elif (result := self.lookup.call(function, args)) is not None:
            self._push(result)
        else:
            self._use([callee, *args])
            self._push(UNKNOWN)

    def _scope(self, function: object) -> Operand:
        """The result of a built-in function that looks at its caller's variables."""
        if function is globals:
            self.reads.meet(self.frame.f_globals, "globals()")
            return Operand(self.frame.f_globals)
        names = [*self.frame.f_code.co_varnames[:1], "__class__"]
        self._use(
            [self._variable(x) for x in (names if function is super else self.frame.f_locals)]
        )
        return UNKNOWN


def _packs_arguments(function: Any) -> bool:
    return bool(function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))


_LOCALS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_LOAD_FAST")
_LOCALS_STORED = ("STORE_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST")
_HANDLERS: dict[str, Callable[[Stack, Instruction], None]] = {
    **dict.fromkeys(_NO_EFFECT, Stack._nothing),
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), Stack._constant),
    **dict.fromkeys((*_LOCALS, *_LOCALS_STORED), Stack._load_local),
    **dict.fromkeys(("STORE_DEREF", "DELETE_DEREF"), Stack._store_cell),
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME"), Stack._load_global),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), Stack._store_global),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), Stack._load_attribute),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), Stack._store_attribute),
    **dict.fromkeys(("STORE_SUBSCR", "DELETE_SUBSCR"), Stack._store_item),
    **dict.fromkeys(("CALL", "CALL_KW"), Stack._call),
    "LOAD_DEREF": Stack._load_cell,
    "LOAD_CLOSURE": Stack._cell_itself,
    "IMPORT_NAME": Stack._import,
    "IMPORT_FROM": Stack._import_from,
    "BINARY_SUBSCR": Stack._load_item,
    "BINARY_OP": Stack._binary,
    "CONTAINS_OP": Stack._contains,
    "IS_OP": Stack._identical,
    "POP_TOP": Stack._pop_unused,
    "PUSH_NULL": Stack._null,
    "COPY": Stack._copy,
    "SWAP": Stack._swap,
}
