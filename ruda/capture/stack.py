"""A copy of the top of a frame's stack, which tells from which objects an instruction reads.

Python shows a trace function each instruction, but not its operands. So the instructions that load
variables, attributes and items are repeated here, without running any of the user's code. Any other
instruction *uses* its operands (see `reads`) and has an unknown result. So one that is not listed
here, as in a later Python, costs needless guards and never a missed one.
"""

from __future__ import annotations

import dis
import functools
import gc
import importlib
import inspect
import sys
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..module import Param
from ..module.fields import Frozen
from ..tensor.tracing import CaptureError
from . import origins
from .lookup import UNKNOWN, Lookup, Operand, is_basic_index, result_of
from .places import ABSENT, DictItem, Place
from .snapshots import METHODS, PLAIN_KINDS
from .trace import Scalar

_NULL = Operand(object())  # what Python pushes beside a callable that is not a method
_SUMS = ("+", "+=", "-", "-=")
_ONE_RESULT = (
    *("BINARY_", "BUILD_", "UNARY_", "LIST_", "DICT_", "SET_FUNCTION_ATTRIBUTE", "GET_ITER"),
    *("CALL_INTRINSIC_", "CALL_FUNCTION_EX", "MAKE_FUNCTION"),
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
        return Stack._pop_unused if name.endswith("NONE") else Stack._test
    if name.startswith(("FORMAT_", "CONVERT_VALUE")):
        return Stack._format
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
        self._written: list[Any] = []  # by the latest instruction
        self.is_in_opaque_call = False  # whether the Python that runs below it is of no account

    def step(self) -> None:
        """The frame is about to run an instruction."""
        instruction = self._instructions[self.frame.f_lasti]
        if instruction is not self._latest:
            for write in self._written:
                write.confirm()
            self._latest, self.is_in_opaque_call, writes = instruction, False, self.reads.writes
            instruction.handler(self, instruction)
            self._written, writes.unconfirmed = writes.unconfirmed, []

    def receive(self, code: types.CodeType, value: object) -> bool:
        """A function that this frame called returns. Whether the result goes on the stack."""
        is_awaited = bool(self._operands) and self._operands[-1].awaits is code
        if is_awaited:
            self._operands[-1] = Operand(value)
        return is_awaited

    @property
    def is_returning(self) -> bool:
        """Python also reports a return, of None, when a frame ends with an exception."""
        return self._latest is not None and self._latest.name.startswith("RETURN_")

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

    def _test(self, instruction: Instruction) -> None:
        self.lookup.test(*self._pop(1))
        if not instruction.effect:
            self._push(UNKNOWN)

    def _build(self, instruction: Instruction) -> None:
        """A slice or a tuple, which is known if it may be an index."""
        operands = self._pop(1 - instruction.effect)
        values = tuple(map(self.lookup.settle, operands))
        if all(is_basic_index(value) or type(value) is str for value in values):
            self._push(Operand(slice(*values) if instruction.name == "BUILD_SLICE" else values))
        else:
            self._use(operands)
            self._push(UNKNOWN)

    def _compare(self, instruction: Instruction) -> None:
        operands = self._pop(2)
        self.reads.compare(x.value for x in operands if issubclass(type(x.value), (Frozen, Param)))
        self.lookup.hand_to_c([x for x in operands if type(x.value) is types.SimpleNamespace])
        self._use(operands)
        self._push(UNKNOWN)

    def _format(self, instruction: Instruction) -> None:
        operands = self._pop(1 - instruction.effect)
        self.lookup.hand_to_c([x for x in operands if type(x.value) is types.SimpleNamespace])
        self._use(operands)
        self._push(UNKNOWN)

    def _pop_unused(self, instruction: Instruction) -> None:
        self.lookup.settle(*self._pop(1))

    def _identical(self, instruction: Instruction) -> None:
        values = list(map(self.lookup.settle, self._pop(2)))
        if {id(Scalar), id(float)} == set(map(id, values)) and not self._is_library:
            raise CaptureError(
                "a float argument is an input of the plan, so its type is not float itself while "
                "tracing. Use isinstance"
            )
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
            if not callable(operand.value):  # then someone has put it there
                builtins: Any = self.frame.f_builtins
                operand = self.lookup.load(DictItem(builtins, name, name))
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
            modules: Any = sys.modules
            self.reads.read(DictItem(modules, name, f"the import of {name}"))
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
        container, key = self._pop(2)
        owner = container.value
        place = self.lookup.entry(owner, key) if type(owner) is defaultdict else None
        if place is not None and place.get() is ABSENT:
            self.lookup.use(self.lookup.attribute(container, "default_factory"))
            self._push(self._read_and_store(place))
        else:
            self._push(self.lookup.item(container, key))

    def _load_slice(self, instruction: Instruction) -> None:
        self._build(instruction._replace(name="BUILD_SLICE", effect=-1))
        self._load_item(instruction)

    def _read_and_store(self, place: Place) -> Operand:
        value = self.reads.read(place)
        self._store(place, UNKNOWN)
        return UNKNOWN if value is ABSENT else Operand(value)

    def _store_item(self, instruction: Instruction) -> None:
        container, key = self._pop(2)
        place = self.lookup.item_to_store(container, key, instruction.name.startswith("DELETE"))
        self._store(place, *self._stored(instruction))

    def _contains(self, instruction: Instruction) -> None:
        key, container = self._pop(2)
        self.lookup.contains(container, key)
        self._push(UNKNOWN)

    def _stored(self, instruction: Instruction) -> list[Operand]:
        return [Operand(ABSENT)] if instruction.name.startswith("DELETE") else self._pop(1)

    def _store(self, place: Place | None, operand: Operand) -> None:
        writes = self.reads.writes
        if place is not None and not self._is_library and operand.counts(place):
            writes.count(place)
            return
        if place is not None and type(operand.value) is list and operand.value is place.get():
            self.reads.read(place)  # as after `+=`
            return
        self.lookup.use(operand)
        if place is not None and (self._is_library or operand.value is ABSENT):
            self.reads.read(place)
        if place is not None and not self._is_library:
            self.reads.assign(place)
        elif place is not None and place.get() is ABSENT and origins.is_lazy(self.frame.f_globals):
            self.reads.fill(place)

    def _binary(self, instruction: Instruction) -> None:
        if instruction.text == "[]":
            self._load_item(instruction)
            return
        left, right = self._pop(2)
        if left.source is not None and instruction.text in _SUMS:
            self._use([right])
            self._push(Operand(UNKNOWN.value, left.source))
        elif type(left.value) is list and instruction.text == "+=":
            self._use([Operand(left.value.extend), right])
            self._push(left)
        else:
            self._use([left, right])
            self._push(UNKNOWN)

    # Calls

    def _call(self, instruction: Instruction) -> None:
        has_names = instruction.name == "CALL_KW"
        operands = self._pop(instruction.value + 2 + has_names)
        callee, *args = [x for x in operands[: len(operands) - has_names] if x is not _NULL]
        # The first draws entropy that its seed then replaces, and the second runs finalizers.
        is_seeding = callee.value is np.random.RandomState and args and type(args[0].value) is int
        self.is_in_opaque_call = bool(is_seeding) or callee.value is gc.collect
        self._push(self._result(callee, args))

    def _result(self, callee: Operand, args: list[Operand]) -> Operand:
        function = callee.value
        if origins.is_watched(function) and function is not importlib.import_module:
            # Its own frame shows what becomes of its arguments, unless they go into a tuple.
            is_packing = function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
            for operand in args:
                (self.lookup.use if is_packing else self.lookup.settle)(operand)
            self._use([callee])
            return result_of(function)
        if function is print:  # a counter that is only printed changes no result
            self._use([x for x in args if x.source is None])
            return UNKNOWN
        if not args and any(function is x for x in (globals, locals, vars, super)):
            return self._scope(function)
        if result := self._writing_call(function, args) or self.lookup.call(function, args):
            return result
        self._use([callee, *args])
        if args and any(function is x for x in (__import__, importlib.import_module)):
            self.reads.use(sys.modules.get(str(args[0].value)))
        elif _reads_attributes(function):
            self.lookup.hand_to_c(args)
        return UNKNOWN

    def _writing_call(self, function: Any, args: list[Operand]) -> Operand | None:
        """The result of a built-in function that writes one known place, or None for another."""
        if function is setattr and len(args) == 3 and type(self.lookup.settle(args[1])) is str:
            self._store(self.lookup.attribute_to_store(args[0], args[1].value), args[2])
            return UNKNOWN
        if type(function) is not types.BuiltinMethodType or not args:
            return None
        is_entry = function.__name__ in ("pop", "setdefault")
        if not is_entry or (place := self.lookup.entry(function.__self__, args[0])) is None:
            return None
        if function.__name__ == "pop" and self.lookup.moves_items(place):
            return None
        self._use(args)
        if function.__name__ == "setdefault" and place.get() is not ABSENT:
            return self.lookup.load(place)
        return self._read_and_store(place)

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


def _reads_attributes(function: object) -> bool:
    """Whether it is code in C that formats objects, or that is not Python's or NumPy's own."""
    if type(function) not in METHODS or type(function) is types.MethodType:
        return function is str
    owner = getattr(function, "__self__", None)
    name = owner.__name__ if type(owner) is types.ModuleType else type(owner).__module__
    return function in (repr, format) or origins.of_module(str(name)) is origins.Origin.USER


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
    **dict.fromkeys(("POP_TOP", "RETURN_VALUE"), Stack._pop_unused),
    **dict.fromkeys(("TO_BOOL", "UNARY_NOT"), Stack._test),
    **dict.fromkeys(("BUILD_SLICE", "BUILD_TUPLE"), Stack._build),
    "LOAD_DEREF": Stack._load_cell,
    "LOAD_CLOSURE": Stack._cell_itself,
    "IMPORT_NAME": Stack._import,
    "IMPORT_FROM": Stack._import_from,
    "BINARY_SUBSCR": Stack._load_item,
    "BINARY_SLICE": Stack._load_slice,
    "COMPARE_OP": Stack._compare,
    "BINARY_OP": Stack._binary,
    "CONTAINS_OP": Stack._contains,
    "IS_OP": Stack._identical,
    "PUSH_NULL": Stack._null,
    "COPY": Stack._copy,
    "SWAP": Stack._swap,
}
