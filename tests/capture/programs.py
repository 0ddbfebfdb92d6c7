"""Programs whose result depends on a number outside them, as source text.

Each is a way to hold the number, a way to change it, and a way for the function to reach the code
that reads it.
"""

import random
import sys
import textwrap
import types
from typing import NamedTuple


class Holder(NamedTuple):
    setup: str  # leaves the number 1.0 somewhere
    read: str
    write: str = ""  # with VALUE for the new number; by default `read` is assigned
    variables: str = ""  # those that `write` assigns


def attribute_of(setup):
    return Holder(setup, "box.v")


HOLDERS = {
    "global": Holder("v = 1.0", "v", variables="v"),
    "globals()": Holder("v = 1.0", "globals()['v']"),
    "eval": Holder("v = 1.0", "eval('v')", "v = VALUE", "v"),
    "cell": Holder(
        """
        def make():
            v = 1.0
            def put(new):
                nonlocal v
                v = new
            return (lambda: v), put
        get, put = make()""",
        "get()",
        "put(VALUE)",
    ),
    "cell of an inner function": Holder(
        """
        def make():
            v = 1.0
            def put(new):
                nonlocal v
                v = new
            return (lambda: [v for _ in 'a'][0]), put
        get, put = make()""",
        "get()",
        "put(VALUE)",
    ),
    "attribute": attribute_of("class Box: pass\nbox = Box(); box.v = 1.0"),
    "namespace": attribute_of("box = types.SimpleNamespace(v=1.0)"),
    "slots": attribute_of("class Box: __slots__ = ('v',)\nbox = Box(); box.v = 1.0"),
    "dataclass": attribute_of("@dataclasses.dataclass\nclass Box: v: float\nbox = Box(1.0)"),
    "class": attribute_of("class box: v = 1.0"),
    "python module": attribute_of("box = types.ModuleType('settings'); box.v = 1.0"),
    "function attribute": attribute_of("def box(): pass\nbox.v = 1.0"),
    "thread local": attribute_of("box = threading.local(); box.v = 1.0"),
    "shadowed class attribute": attribute_of("class Box: v = 1.0\nbox = Box()"),
    "class of an instance": Holder("class Box: v = 1.0\nbox = Box()", "box.v", "Box.v = VALUE"),
    "class of a new instance": Holder("class Box: v = 1.0", "Box().v", "Box.v = VALUE"),
    "base class": Holder("class A: v = 1.0\nclass B(A): pass", "B.v", "A.v = VALUE"),
    "subclass": Holder("class A: v = 1.0\nclass B(A): pass", "B.v"),
    "type()": Holder("class Box: v = 1.0\nbox = Box()", "type(box).v"),
    "super()": Holder(
        "class A: v = 1.0\nclass B(A):\n def get(self): return super().v\nbox = B()",
        "box.get()",
        "A.v = VALUE",
    ),
    "replaced __dict__": Holder(
        "class Box: pass\nbox = Box(); box.v = 1.0", "box.v", "box.__dict__ = {'v': VALUE}"
    ),
    "property": attribute_of(
        """
        class Box:
            _v = 1.0
            @property
            def v(self): return self._v
            @v.setter
            def v(self, new): self._v = new
        box = Box()"""
    ),
    "descriptor": attribute_of(
        """
        class Field:
            value = 1.0
            def __get__(self, owner, kind): return self.value
            def __set__(self, owner, new): self.value = new
        class Box: v = Field()
        box = Box()"""
    ),
    "__getattr__": attribute_of(
        """
        class Box:
            def __init__(self): self.__dict__['items'] = {'v': 1.0}
            def __getattr__(self, name): return self.items[name]
            def __setattr__(self, name, new): self.items[name] = new
        box = Box()"""
    ),
    "dict with attributes": attribute_of(
        """
        class Box(dict):
            __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__
        box = Box(v=1.0)"""
    ),
    "getattr": Holder(
        "box = types.SimpleNamespace()", "getattr(box, 'v', 1.0)", "setattr(box, 'v', VALUE)"
    ),
    "computed name": Holder(
        "box = types.SimpleNamespace(v=1.0)", "getattr(box, 'V'.lower())", "box.v = VALUE"
    ),
    "vars": Holder("box = types.SimpleNamespace(v=1.0)", "vars(box)['v']"),
    "attrgetter": Holder(
        "box = types.SimpleNamespace(v=1.0); get = operator.attrgetter('v')",
        "get(box)",
        "box.v = VALUE",
    ),
    "copy": Holder(
        "class Box: pass\nbox = Box(); box.v = 1.0", "copy.copy(box).v", "box.v = VALUE"
    ),
    "asdict": Holder(
        "@dataclasses.dataclass\nclass Box: v: float\nbox = Box(1.0)",
        "dataclasses.asdict(box)['v']",
        "box.v = VALUE",
    ),
    "result of a call": Holder("box = types.SimpleNamespace(v=1.0)\nget = lambda: box", "get().v"),
    "cached singleton": Holder(
        "get = functools.cache(lambda: types.SimpleNamespace(v=1.0)); get()", "get().v"
    ),
    "weak reference": Holder("class Box: v = 1.0\nbox = Box(); ref = weakref.ref(box)", "ref().v"),
    "deep": Holder(
        "N = types.SimpleNamespace; box = N(a=[N(b={'c': N(d=(N(e=N(v=1.0)),))})])",
        "box.a[0].b['c'].d[0].e.v",
    ),
    "dict": Holder("box = {'v': 1.0}", "box['v']"),
    "dict.get": Holder("box = {}", "box.get('v', 1.0)", "box.update(v=VALUE)"),
    "dict values": Holder("box = {'v': 1.0}", "sum(box.values())", "box['v'] = VALUE"),
    "dict view": Holder("box = {'v': 1.0}; view = box.values()", "sum(view)", "box['v'] = VALUE"),
    "keywords": Holder("box = {'v': 1.0}", "(lambda v: v)(**box)", "box['v'] = VALUE"),
    "defaultdict": Holder("box = collections.defaultdict(lambda: 1.0)", "box['v']"),
    "ChainMap": Holder("box = collections.ChainMap({}, {'v': 1.0})", "box['v']"),
    "mapping proxy": Holder(
        "box = {'v': 1.0}; view = types.MappingProxyType(box)", "view['v']", "box['v'] = VALUE"
    ),
    "list": Holder("box = [0.0, 1.0]", "box[1]"),
    "end of a list": Holder("box = [1.0]", "box[-1]", "box.append(VALUE)"),
    "long list": Holder("box = [0.0] * 999 + [1.0]", "sum(box)", "box[-1] = VALUE"),
    "objects in a list": Holder(
        "box = [types.SimpleNamespace(v=1.0)]", "sum(x.v for x in box)", "box[0].v = VALUE"
    ),
    "set": Holder("box = {1.0}", "max(box)", "box.add(VALUE)"),
    "deque": Holder("box = collections.deque([1.0], 1)", "box[0]", "box.append(VALUE)"),
    "array": Holder("box = np.ones(2)", "box[1]"),
    "large array": Holder("box = np.ones(20_000)", "box[-1]"),
    "view of an array": Holder(
        "box = np.ones(1); view = np.broadcast_to(box, 3)", "view.max()", "box[0] = VALUE"
    ),
    "array.array": Holder("box = array.array('d', [1.0])", "box[0]"),
    "default": Holder("def get(v=1.0): return v", "get()", "get.__defaults__ = (VALUE,)"),
    "keyword default": Holder(
        "def get(*, v=1.0): return v", "get()", "get.__kwdefaults__['v'] = VALUE"
    ),
    "mutable default": Holder(
        "box = [1.0]\ndef get(box=box): return box[0]", "get()", "box[0] = VALUE"
    ),
    "partial": Holder(
        "get = functools.partial(lambda v: v, v=1.0)", "get()", "get.keywords['v'] = VALUE"
    ),
    "rebound function": Holder(
        "get = lambda: 1.0", "get()", "get = (lambda v: lambda: v)(VALUE)", "get"
    ),
    "patched method": Holder(
        "class Box:\n def __float__(self): return 1.\nbox = Box()",
        "float(box)",
        "Box.__float__ = (lambda v: lambda self: float(v))(VALUE)",
    ),
    "context variable": Holder(
        "box = contextvars.ContextVar('v', default=1.0)", "box.get()", "box.set(VALUE)"
    ),
    "environment": Holder(
        "os.environ['RUDA_TEST_NUMBER'] = '1'",
        "float(os.environ.get('RUDA_TEST_NUMBER'))",
        "os.environ['RUDA_TEST_NUMBER'] = str(VALUE)",
    ),
    "import": Holder("v = 1.0", "__import__(__name__).v", "v = VALUE", "v"),
    "import from": Holder(
        "v = 1.0\ndef get():\n from program import v\n return v", "get()", "v = VALUE", "v"
    ),
}

# Each defines `step(x, *arguments)`, which runs BODY, and may set `arguments`.
REACHES = {
    "directly": "def step(x):\n    BODY",
    "helper": "def helper(x):\n    BODY\nstep = lambda x: helper(x)",
    "function in a list": "def f(x):\n    BODY\nhooks = [f]\nstep = lambda x: hooks[0](x)",
    "loop over functions": """
        def helper(x):
            BODY
        hooks = {'a': helper}
        def step(x):
            for hook in hooks.values():
                x = hook(x)
            return x""",
    "function as an argument": "def f(x):\n    BODY\nstep, arguments = (lambda x, f: f(x)), [f]",
    "default argument": "def f(x):\n    BODY\nstep = lambda x, f=f: f(x)",
    "partial": "def f(_, x):\n    BODY\nstep = functools.partial(f, 0)",
    "map": "def f(x):\n    BODY\nstep = lambda x: next(map(f, [x]))",
    "generator": "def f(x):\n    BODY\ndef g(x):\n    yield f(x)\nstep = lambda x: list(g(x))[0]",
    "decorated": """
        def decorate(f):
            return functools.wraps(f)(lambda *args: f(*args))
        @decorate
        def step(x):
            BODY""",
    "static method": """
        class Owner:
            @staticmethod
            def f(x):
                BODY
        step = lambda x: Owner.f(x)""",
    "method of an argument": """
        class Owner:
            def f(self, x):
                BODY
        step, arguments = (lambda x, a: a.f(x)), [Owner()]""",
    "operator": """
        class Owner:
            def __matmul__(self, x):
                BODY
        a = Owner()
        step = lambda x: a @ x""",
    "callable object": """
        class Owner:
            def __call__(self, x):
                BODY
        step = Owner()""",
    "closed-over module": """
        class Loss(ruda.Module):
            def forward(self, x):
                BODY
        loss = Loss()
        step = lambda x: loss(x)""",
    "layer of an argument": """
        class Layer(ruda.Module):
            def forward(self, x):
                BODY
        step, arguments = (lambda x, model: model(x)), [ruda.nn.Sequential(Layer())]""",
    "custom gradient": """
        def f(x):
            BODY
        g = ruda.custom_gradient(lambda x: (f(x), lambda grad: grad))
        step = lambda x: g(x)""",
    "compiled function": "@wrap\ndef f(x):\n    BODY\nstep = lambda x: f(x)",
}

CALLS = 12
# The calls before which the caller changes it, and what the function does before and after reading.
CHANGES = {
    "once, late": ({10}, "", ""),
    "before the second call": ({1}, "", ""),
    "now and then": ({2, 5, 6, 11}, "", ""),
    "by the function, before reading": (set(), "change()", ""),
    "by the function, after reading": (set(), "", "change()"),
    "by the function, inline": (set(), "WRITE", ""),
    "by the function, up to a limit": ({9}, "", "if READ < 3: change()"),
}

_IMPORTS = """
import array, collections, contextvars, copy, dataclasses, functools, operator, os, threading
import types, weakref
import numpy as np
import ruda
arguments = []
"""


def source(holder, change, reach, is_int):
    held, (_, before, after) = HOLDERS[holder], CHANGES[change]
    write = (held.write or f"{held.read} = VALUE").replace("VALUE", f"{held.read} + 1")
    declared = f"global {held.variables}" if held.variables else "pass"
    body = [declared, before, "y = x * READ", after, "return y"]
    text = textwrap.dedent(REACHES[reach])
    indent = next(line for line in text.splitlines() if "BODY" in line).removesuffix("BODY")
    setup = textwrap.dedent(held.setup).replace("1.0", "1" if is_int else "1.0")
    parts = [_IMPORTS, setup, f"def change():\n    {declared}\n    {write}"]
    text = "\n".join([*parts, text.replace("BODY", f"\n{indent}".join(filter(None, body)))])
    return text.replace("WRITE", write).replace("READ", held.read)


def run(holder, change, reach, is_int, wrap, x):
    """The result of each call, and at last the number that is left."""
    module = sys.modules["program"] = types.ModuleType("program")
    module.wrap, results = wrap, []
    try:
        exec(source(holder, change, reach, is_int), vars(module))
        step = wrap(module.step)
        for call in range(CALLS):
            if call in CHANGES[change][0]:
                module.change()
            results.append(step(x, *module.arguments).item())
        return [*results, eval(HOLDERS[holder].read, vars(module))]
    finally:
        del sys.modules["program"]


def sample(seed):
    """Every pair of a holder and a change, each with a reach and a kind of number by chance."""
    generator = random.Random(seed)
    return [
        (holder, change, generator.choice(list(REACHES)), generator.random() < 0.5)
        for holder in HOLDERS
        for change in CHANGES
    ]
