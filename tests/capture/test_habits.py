"""Programs as people write them. The line after `---` runs before the twelfth of 14 calls."""

import os
import pickle
import sys
import threading
import types
from collections import deque

import numpy as np
import pytest

import ruda
from ruda import CaptureError, Tensor, nn
from tests.capture.helpers import count_traces

pytestmark = pytest.mark.filterwarnings("ignore::ruda.capture.RetraceWarning")

PRELUDE = """
import abc, builtins, contextlib, copy, dataclasses, enum, functools, logging, os, pathlib, queue
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
import operator
import numpy as np
import ruda
from ruda import Tensor, nn
from ruda.optim import GradientsParams, LrScheduler, OptimizerAdaptor, Sgd
B = ruda.Autodiff(ruda.NumpyBackend())
x, model, optim, state = Tensor([1.0, 2.0], B), nn.Linear(2, 2, backend=B), Sgd().init(), None
class Bag:
    def __init__(self, **fields): vars(self).update(fields)
def call(f, n): return f(x)
def descend(model, loss):
    return optim.step(0.1, model, GradientsParams.from_grads(loss.backward(), model))
class Hooked(OptimizerAdaptor):
    def step(self, *args): hook(self); return super().step(*args)
def step(m): return descend(m, m(x).sum())
def gradients(m): return GradientsParams.from_grads(m(x).sum().backward(), m)
class Rated(LrScheduler):
    def rate_at(self, k): return rate()
"""

# These are traced only to make a plan or to check it.
QUICK = {
    "a private attribute of an optimizer that is read by its name": """
        optim = Hooked(Sgd()); optim._weight = 1.0
        def f(x): return x * operator.attrgetter("_weight")(optim)
        def call(f, n): return f(x)
        --- optim._weight = 2.0""",
    "a deep copy after an optimizer's own step": """
        optim, config = Hooked(Sgd()), SimpleNamespace(scales=[2.0])
        def hook(optim): pass
        def f(m): return step(m)(x) * copy.deepcopy(config).scales[0]
        def call(f, n): return f(model)""",
    "slots beside items and fields": """
        class Batch(list):
            __slots__ = ("size",)
            def __init__(self, items): super().__init__(items); self.size = len(self)
        class Tagged: __slots__ = ("tag",)
        @dataclasses.dataclass
        class Result(Tagged):
            y: Batch
            def __post_init__(self): self.tag = "train"
        size = 2
        def f(batch): return Result(Batch([sum(batch) / batch.size]))
        def call(f, n):
            batch = Batch([x * n, x]); batch.size = size
            return (result := f(batch)), result.tag, result.y.size
        --- size = 4""",
    "a field that only its class holds": """
        @dataclasses.dataclass
        class Batch:
            x: Tensor
            seen: int = dataclasses.field(init=False, default=0)
        def f(batch): return dataclasses.replace(batch, x=batch.x * 2)
        def call(f, n): return (batch := f(Batch(x * n))), batch.seen""",
    "values that libraries work out on first use, after a schedule": """
        class Config:
            @functools.cached_property
            def scale(self): return 2.0
        Mode = enum.Flag("Mode", "A B")
        schedule, config, path = Rated(), Config(), pathlib.Path("runs") / "a"
        def rate(): return 0.1
        def f(m):
            m = optim.step(schedule, m, gradients(m))
            return m(x) * config.scale, str(path), (Mode.A | Mode.B).value
        def call(f, n): return f(model)""",
    "a deep copy after a schedule": """
        schedule, config = Rated(), SimpleNamespace(scales=[2.0])
        def rate(): return 0.1
        def f(m): return optim.step(schedule, m, gradients(m))(x) * copy.deepcopy(config).scales[0]
        def call(f, n): return f(model)
        --- config.scales[0] = 3.0""",
    "statistics of a fork that is used after its step": """
        model, rows = nn.BatchNorm(2, backend=B), Tensor([[1.0, 2.0], [0.5, -1.0]], B)
        def f(m):
            old = m.fork(B); new = descend(old, old(rows).sum()); old(rows * 3)
            return new, old
        def call(f, n): return [m.valid()(rows.inner()) for m in f(model)]""",
    "a list with a constructor of its own": """
        class Series(list):
            def __init__(self, name): self.name = name
        weights = Series("weights"); weights += [2, 3]
        def f(x, weights): result = Series("loss"); result.append(x * sum(weights)); return result
        def call(f, n): result = f(x * n, weights); return result, result.name
        --- weights.append(4)""",
    "a named tuple with a constructor of its own": """
        class Range(namedtuple("Range", "low high")):
            def __new__(cls, x): return super().__new__(cls, x.min(), x.max())
        def f(x, before): return Range(x + before.high)
        def call(f, n): return f(x * n, Range(x))""",
    "a dataclass with more than its fields": """
        state = []
        @dataclasses.dataclass
        class Result:
            y: Tensor
            def __post_init__(self): self.parts, self.history = {"twice": [self.y * 2]}, state
        def f(x): return Result(x + 1)
        def call(f, n): result = f(x * n); return result, result.history is state""",
    "an argument with more than its fields": """
        @dataclasses.dataclass
        class Batch:
            x: Tensor
            def __post_init__(self): self.notes = []
        def f(batch): return batch.x * 2, batch.notes
        def call(f, n): y, notes = f(batch := Batch(x * n)); return y, notes is batch.notes""",
    "dicts of other kinds": """
        class Weighted(dict): pass
        class Dotted(dict): __getattr__ = dict.__getitem__
        def f(x, t):
            rows, weighted = defaultdict(lambda: 0.0), Weighted(y=x)
            rows[f"above {t}"] += (x > t).sum(); weighted.weights = {"y": t * 2}
            return rows, weighted, weighted.weights, Dotted(y=x * t), UserDict(y=x * t)
        def call(f, n):
            rows, weighted, weights, *others = f(x, n / 4)
            return rows, rows["new"], weighted, weights, weighted.weights is weights, others""",
    "a returned dict that is replaced by an equal one": """
        config = {"s": 2.0}
        def f(x): return x * sum(config.values()), config
        def call(f, n): return n, f(x)[1] is config
        --- config = {"s": 2.0}""",
    "a returned item that is replaced by an equal one": """
        config = {"notes": []}
        def f(x): return {**config, "y": x * 2}
        def call(f, n): return n, f(x)["notes"] is config["notes"]
        --- config["notes"] = []""",
    "results that are handed out twice": """
        def f(m):
            made = gradients(m), m.replace(bias=m.bias.map(abs)), m(x)
            return made, list(made)
        def call(f, n): return [a is b for a, b in zip(*f(model))]""",
    "gradients that are stored, changed and consumed": """
        kept = Bag()
        def f(m, grads):
            kept.grads = grads; grads.remove(m.bias.id)
            return optim.step(0.1, m, grads)
        def call(f, n):
            return f(model, grads := gradients(model)), repr(grads), kept.grads is grads""",
    "gradients that change after they were handed out": """
        kept = Bag()
        def f(m): kept.grads = grads = gradients(m); step(m); grads.remove(m.bias.id)
        def call(f, n): f(model); return [kept.grads.get(id) for id in kept.grads]""",
    "a cache that is cleared": """
        S = 1.0
        get = functools.lru_cache(lambda: S)
        def f(x): return x * get()
        --- S = 3.0; get.cache_clear()""",
    "a cached dict": """
        get = functools.lru_cache(maxsize=1)(lambda: {"s": 1.0})
        def f(x): return x * get()["s"]
        --- get()["s"] = 3.0""",
    "a cached array": """
        get = functools.cache(lambda: np.ones(2))
        def f(x): return x * Tensor(get(), B)
        --- get()[0] = 3""",
    "a context manager as a decorator": """
        config, now = Bag(s=1.0), Bag(s=0.0)
        @contextlib.contextmanager
        def scaled(c):
            old, now.s = now.s, c.s
            yield
            now.s = old
        @scaled(config)
        def f(x): return x * now.s
        --- config.s = 3.0""",
    "a library's container that ruda reads": """
        values = UserList([1.0, 2.0])
        def f(x): return x * Tensor(values, B)
        --- values[0] = 3.0""",
    "a template": """
        config = Bag(s=1.0)
        def f(x): return x * float("{c.s}".format(c=config))
        --- config.s = 3.0""",
    "a namespace as text": """
        config = SimpleNamespace(s=1.0)
        def f(x): return x, str(config)
        --- config.s = 3.0""",
    "namespaces that are compared": """
        a, b = SimpleNamespace(s=1.0), SimpleNamespace(s=1.0)
        def f(x): return x * (1 if a == b else 2)
        --- a.s = 3.0""",
    "an equal dict with another default": """
        config = Bag(table=defaultdict(lambda: 1.0))
        def f(x): return x * copy.copy(config.table)["k"]
        --- config.table = defaultdict(lambda: 3.0)""",
    "an object as a key": """
        task = Bag(s=1.0)
        def f(batch): return [x * key.s for key, x in batch.items()]
        def call(f, n): return f({task: x})
        --- task.s = 3.0""",
    "a logger's level": """
        log = logging.Logger("habits", logging.WARNING)
        def f(x): return x * (2 if log.isEnabledFor(logging.DEBUG) else 1)
        --- log.level = logging.DEBUG; log._cache.clear()""",
    "a read-only view of a buffer": """
        raw = bytearray(np.ones(2).tobytes())
        values = np.frombuffer(raw)
        values.flags.writeable = False
        def f(x): return x * Tensor(values, B)
        --- raw[:8] = np.float64(3).tobytes()""",
    "a part of a table that is too large to compare": """
        table = np.zeros((9000, 1000))
        def f(x): return x + Tensor(table[5, : x.shape[0]], B)
        def call(f, n): table[6, 0] = n; return f(x)
        --- table[5, 1] = 3""",
    "large containers": """
        known, rows = set(range(200_000)), [1.0] * 200_000
        def f(x): return x * sum(rows[:2]) * (2 if rows and 3 in known else 1)
        --- known.remove(3); rows[1] = 5.0""",
    "the backend": """
        def f(x):
            is_cpu = isinstance(x.backend.base, ruda.NumpyBackend)
            return x * {B: 2}.get(x.backend, 1), x.backend == B, B != x.backend, is_cpu""",
    "the type of a float": """
        @dataclasses.dataclass
        class Config: s: float
        def f(c, x):
            kinds = type(c.s) in (int, float), np.isscalar(c.s), type(c.s) is dict
            return x * dataclasses.asdict(copy.deepcopy(c))["s"], kinds
        def call(f, n): return f(Config(n / 2), x)""",
    "NumPy's functions of a float": """
        def f(x, s): return x * (np.float64(2) * s + np.sqrt(s))
        def call(f, n): return f(x, float(n))""",
    "an enum of floats": """
        class Level(float, enum.Enum): LOW = 1.0
        def f(x, level): return x * (5 if level is Level.LOW else 1)
        def call(f, n): return f(x, Level.LOW)""",
    "a log of text": """
        state = []
        def f(x, lr): state.append(f"lr={lr}, sum={(x * lr).sum()}"); return x
        def call(f, n): return f(x, n / 4)""",
    "a row that is logged and returned": """
        state = []
        def f(model):
            state.append(row := {"loss": model(x).sum()})
            row["model"] = descend(model, row["loss"])
            return row
        def call(f, n): row = f(model); row["n"] = n; return row""",
    "results in a namespace": """
        def f(x): return SimpleNamespace(y=x * 2), Bag(y=x * 3), pathlib.PurePath("a")""",
    "a defaultdict of logs": """
        state = defaultdict(list)
        def f(x): state["loss"].append(x * 2)
        --- state.clear()""",
    "setdefault, setattr and +=": """
        state = Bag(by_name={}, every=[])
        def f(x):
            state.by_name.setdefault("loss", []).append(x * 2)
            setattr(state, "last", x * 3)
            state.every += [x * 4]""",
    "a log behind a function and a property": """
        state = Bag(log=[], last=None)
        class Trainer:
            @property
            def kept(self): return state
        trainer, get = Trainer(), lambda: state.log
        def f(x): get().append(x * 2); trainer.kept.last = x * 3""",
    "a counter that is reset": """
        state = Counter()
        def f(x): state["n"] += 1; return x
        --- state.clear()""",
    "a counter that is printed": """
        state = Bag(n=0)
        def f(x): state.n += 1; print(state.n); return x""",
    "auxiliary losses": """
        state = []
        def f(model):
            state.append((model(x) ** 2).mean())
            model = descend(model, model(x).sum() + sum(state))
            state.clear()
            return model
        def call(f, n): global model; model = f(model); return model""",
    "scratch space": """
        state = {}, []
        def f(x):
            state[0]["a"] = x * 2
            state[1].append(x * 3)
            return state[0].pop("a") * len(state[1]) + state[1].pop()""",
    "a config that is also a global": """
        config, state = {"decay": 2}, Bag(n=0)
        def f(model, c):
            state.n += 1
            return descend(model, model(x).sum() * c["decay"])(x) * config["decay"]
        def call(f, n): return f(model, config)""",
    "an optional import and a missing variable": """
        def f(x):
            with contextlib.suppress(ImportError):
                import a_package_that_is_not_there
            return x * float(os.environ.get("RUDA_TEST_ABSENT", 2))
        def call(f, n): os.environ["RUDA_TEST_NUMBER"] = str(n); return f(x)""",
    "a generator with a fixed seed": """
        def f(x): return x * Tensor(np.random.RandomState(0).randn(2), B)""",
    "a cached tuple": """
        get = functools.cache(lambda: ({"s": 1.0},))
        def f(x): return x * get()[0]["s"]
        --- get()[0]["s"] = 3.0""",
    "a cached list that is returned": """
        get = functools.cache(lambda: [1])
        def f(x): return get()
        def call(f, n): return f(x) is get()""",
    "a table by backend that is filled on first use": """
        state = {}
        def f(x):
            if x.backend not in state: state[x.backend] = Tensor([3.0, 4.0], x.backend)
            return x * state[x.backend]
        def call(f, n): return f(x), [Tensor(1.0, key) for key in state]""",
    "a property that falls back": """
        class Config:
            s = 1.0
            @property
            def part(self): raise AttributeError
            def __getattr__(self, name): return inner
        config, inner = Config(), Bag(s=1.0)
        def f(x): return x * config.part.s
        --- inner.s = 3.0""",
    "keys that are stored again": """
        state = {}
        def f(x):
            state["a"], state["b"] = x, x * 2
            del state["a"]
            state["a"] = x * 3
        def call(f, n): state.clear(); f(x)""",
    "a dict with methods of its own": """
        class Doubling(dict):
            def __setitem__(self, key, value): super().__setitem__(key, value * 2)
        def f(row): row["y"] = row.pop("x")
        def call(f, n): f(row := Doubling(x=x, n=1)); return row""",
    "an ordered argument": """
        def f(row): row.move_to_end("a")
        def call(f, n): f(row := OrderedDict(a=x, b=x * 2)); return row""",
    "a set, a deque and an array, each in two places": """
        state = []
        def f(x):
            state.append(made := (deque([x * 2], 2), {1}, np.zeros(1)))
            return made
        def call(f, n):
            window, members, array = f(x * n)
            window.extend([n, n]); members.add(n); array += n""",
    "a result with an abstract base": """
        class Result(Bag, abc.ABC): pass
        def f(x): return Result(y=x * 2)""",
    "a flag that is lowered around a step": """
        optim, state = Hooked(Sgd()), Bag(busy=None, seen=[])
        def hook(optim): state.seen.append(state.busy); state.busy = "step"
        def f(m): state.busy = False; step(m); state.busy = False
        def call(f, n): f(model)""",
    "a row that a step adds to": """
        optim, state = Hooked(Sgd()), []
        def hook(optim): state[-1]["step"] = len(optim.row); optim.row.append(sum(optim.array))
        def f(m):
            optim.row, optim.array = row, array = [1], np.ones(2)
            state.append(entry := {"row": row})
            step(m)
            row.append(2); entry["end"] = x * 2; array += 1
        def call(f, n): f(model); return optim.array""",
    "a setting that changes between calls and is read after a step": """
        optim, config = Hooked(Sgd()), Bag(s=1.0)
        def hook(optim): config.s += 0.0
        def f(m): return step(m)(x) * config.s
        def call(f, n): return f(model)
        --- config.s = 3.0""",
}

# These are right, but may be traced on every call.
SLOW = {
    "an attribute that two arguments share at first": """
        class Batch(dict):
            def __init__(self, ids): self["x"], self.ids = x, ids
        def f(a, b): return a["x"] + b["x"], a.ids
        def call(f, n):
            a = Batch([1]); b = Batch(a.ids if n < 3 else [1])
            return f(a, b)[1] is a.ids""",
    "a returned list that an argument has at first": """
        @dataclasses.dataclass
        class Batch: x: Tensor
        state = []
        def f(batch): return batch.x * 2, state
        def call(f, n):
            batch = Batch(x); batch.notes = state if n < 3 else []
            return f(batch)[1] is state""",
    "an array that is changed after a step in bfloat16": """
        half = ruda.Autodiff(ruda.NumpyBackend(float_dtype="bfloat16"))
        model, x, state = nn.Linear(2, 2, backend=half), Tensor([1.0, 2.0], half), np.zeros(1)
        def f(m): m = optim.step(0.1, m, gradients(m)); state[0] += 1
        def call(f, n): return f(model)""",
    "a window that a schedule reads": """
        schedule, state = Rated(), deque(maxlen=2)
        def rate(): return state[-1].item() / 100 if state else 0.0
        def f(m, y): state.append(y.sum()); return optim.step(schedule, m, gradients(m))
        def call(f, n): return f(model, x * n)""",
    "a window that grows after a schedule has read it": """
        schedule, state = Rated(), deque()
        def rate(): return 0.1 / (1 + len(state))
        def f(m): m = optim.step(schedule, m, gradients(m)); state.append(1); return m
        def call(f, n): return f(model)""",
    "a dict that a schedule writes too": """
        schedule, state = Rated(), {}
        def rate(): state["rate"] = len(state) / 10; return 0.1
        def f(m, y): state.update(y=y * 2); return optim.step(schedule, m, gradients(m))
        def call(f, n): f(model, x * n)""",
    "an array that is changed after ruda's own step": """
        state = np.zeros(1)
        def f(m, lr): m = optim.step(lr, m, gradients(m)); state[0] += 1; return m
        def call(f, n): return f(model, 0.1)""",
    "a window of losses": """
        state = deque(maxlen=3)
        def f(x): state.append(x * 2); return sum(state)
        def call(f, n): return f(x * n)""",
    "changes in place": """
        state = [], {}, set()
        def f(x):
            state[0].insert(0, x * 2)
            state[1].update(loss=x * 3)
            state[2].add(len(state[0]))
        def call(f, n): return f(x * n)""",
    "callbacks by name": """
        class Callback:
            def __init__(self): self.n, self.log = 0, []
            def on_step(self, loss): self.n += 1; self.log.append(loss)
        state, event = [Callback(), Callback()], "step"
        def f(x):
            for callback in state: getattr(callback, "on_" + event)(x * 2)""",
    "work for another thread": """
        config = Bag(s=1.0)
        def f(x):
            with ThreadPoolExecutor(1) as pool: return x * pool.submit(lambda: config.s).result()
        --- config.s = 3.0""",
    "queues": """
        first, second = queue.Queue(), queue.SimpleQueue()
        def f(x): second.put(first.get()); return x * second.qsize()
        def call(f, n): first.put(n); return f(x)""",
    "the least recently used entry": """
        state = OrderedDict(a=1, b=2, c=3), dict(a=1, b=2, c=3)
        def f(x):
            state[0].move_to_end(next(iter(state[0])))
            state[1]["a"] = state[1].pop("a")
            state[1]["b"] = state[1].pop("b")
        --- state[1]["c"] = state[1].pop("c")""",
    "text in a window": """
        state = deque(maxlen=2), {}
        def f(x): state[0].append(f"{x * 2}"); state[1].update({str(x): 1})
        def call(f, n): return f(x * n)""",
    "a row that is inserted and returned": """
        state = []
        def f(x): state.insert(0, row := {"a": [1]}); return row
        def call(f, n): f(x)["a"].append(n)""",
    "a row and a function that adds to it": """
        def f(x): row = [x * 2]; return row, lambda n: row.append(n), row.append
        def call(f, n): row, add, append = f(x); add(n); append(-n); return row""",
    "a result that contains itself": """
        def f(x): result = Bag(y=x * 2); result.parts = [result]; return result
        def call(f, n): result = f(x * n); return result.y, result.parts[0] is result""",
    "views": """
        state = np.zeros((2, 2))
        def f(x): own = np.zeros(3); return state[0], own[:2], own[1:]
        def call(f, n): row, a, b = f(x); row += 1; a[1] = n; return b""",
    "a list that is sorted for a step": """
        optim, state = Hooked(Sgd()), ([], [])
        def hook(optim): state[1].append(list(state[0])); state[0].append(len(state[1]))
        def f(m): state[0].append(0); state[0].sort(reverse=True); step(m)
        def call(f, n): f(model)""",
    "a stack around a step": """
        optim, state = Hooked(Sgd()), (["outer"], [])
        def hook(optim): state[1].append(list(state[0]))
        def f(m): state[0].insert(0, "inner"); step(m); state[0].reverse(); step(m); state[0].pop()
        def call(f, n): f(model)""",
}

REFUSED = {
    "a key that a library stores after a schedule has looked for it": """
        schedule, flags = Rated(), UserDict()
        def rate(): return 0.1 if flags.get("warm") else 0.0
        def f(m): m = optim.step(schedule, m, gradients(m)); flags["warm"] = True; return m
        def call(f, n): return f(model)""",
    "a value that only a schedule stores": """
        schedule, state = Rated(), None
        def rate(): global state; state = 0.1; return state
        def f(m): return optim.step(schedule, m, gradients(m))(x) * state
        def call(f, n): return f(model)""",
    "a function that a step swaps": """
        optim = Hooked(Sgd()); optim.weigh = first = lambda x: x * 0
        def hook(optim): optim.weigh = abs if late else first
        def f(m): step(m); return optim.weigh(x)
        def call(f, n): global late; late = n > 10; return f(model)""",
    "an attribute that only a step makes": """
        optim = Hooked(Sgd()); optim.rates = []
        def hook(optim): optim.rates.append(0.1)
        def f(m): step(m); return optim.rates[-1]
        def call(f, n): return f(model)""",
    "an array that is changed after a schedule has read it": """
        schedule, state = Rated(), np.ones(1)
        def rate(): return 0.1 / state[0]
        def f(m): m = optim.step(schedule, m, gradients(m)); state[0] += 1
        def call(f, n): return f(model)""",
    "a parameter in a list": """
        no_decay = [model.bias]
        def f(m): return sum(p.value.sum() for _, p in m.named_params() if p not in no_decay)
        def call(f, n): return f(model)""",
    "a layer by its identity": """
        target, model = model, nn.Sequential(model)
        def f(model): return [layer is target for layer in model]
        def call(f, n): return f(model)""",
    "a module by its address": """
        rates = {id(model): 2.0}
        def f(model): return model(x) * rates.get(id(model), 1.0)
        def call(f, n): return f(model)""",
    "a module that is counted": """
        models = [model]
        def f(model): return model(x) * models.count(model)
        def call(f, n): return f(model)""",
    "the exact type of a float": """
        def f(s): return type(s) is float
        def call(f, n): return f(0.5)""",
    "a masked array": """
        def f(x, a): return x * a.sum()
        def call(f, n): return f(x, np.ma.array([1.0, 2.0], mask=[0, 1]))""",
    "a draw beside a setting named seed": """
        args = Bag(seed=0)
        def f(x): return x * np.random.rand() + args.seed""",
    "a flag that a step raises": """
        optim = Hooked(Sgd())
        def hook(optim): optim.skipped = late
        def f(m): optim.skipped = False; step(m); return optim.skipped
        def call(f, n): global late; late = n > 10; return f(model)""",
    "the length of a log that a step adds to": """
        optim, state = Hooked(Sgd()), []
        def hook(optim): state.append(1)
        def f(m): before = sum(state); step(m); return len(state) - before
        def call(f, n): return f(model)""",
    "an array that is changed after a step": """
        optim, state = Hooked(Sgd()), np.zeros(1)
        def hook(optim): optim.seen = state[0]
        def f(m): step(m); state[0] += 1
        def call(f, n): return f(model)""",
    "a setting of the device": """
        B.base.tag = "fast"
        def f(x): return getattr(x.backend.base, "tag", None)""",
}


def plain(value):
    if isinstance(value, Tensor):
        return np.round(value.numpy().astype(float), 3).tolist()
    if isinstance(value, nn.Linear):
        return [plain(param.value) for _, param in value.named_params()]
    if isinstance(value, dict):
        return type(value).__name__, [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value).__name__, list(map(plain, value))
    return (type(value).__name__, plain(vars(value))) if hasattr(value, "__dict__") else repr(value)


def run(source, wrap, monkeypatch):
    body, _, change = source.replace("\n        ", "\n").partition("\n--- ")
    module, seen = types.ModuleType("habit"), []
    monkeypatch.setitem(sys.modules, "habit", module)
    monkeypatch.setenv("RUDA_TEST_NUMBER", "")
    ruda.seed(0)
    exec(PRELUDE + body, vars(module))
    function = wrap(module.f)
    for number in range(14):
        exec(change if number == 11 else "", vars(module))
        seen.append((plain(module.call(function, number)), plain(module.state)))
    return seen


@pytest.mark.parametrize("name", QUICK | SLOW)
def test_compiled_equals_eager(monkeypatch, name):
    source, traced = (QUICK | SLOW)[name], count_traces(monkeypatch)
    wanted = run(source, lambda function: function, monkeypatch)
    assert run(source, ruda.compile, monkeypatch) == wanted
    assert "---" not in source or wanted[10] != wanted[11]
    assert name in SLOW or len(traced) <= 7


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_differ_is_refused(monkeypatch, name):
    run(REFUSED[name], lambda function: function, monkeypatch)
    with pytest.raises(CaptureError):
        run(REFUSED[name], ruda.compile, monkeypatch)


def test_an_error_after_a_users_step_keeps_its_kind(monkeypatch):
    source = """
        schedule = Rated()
        def rate(): return 0.1
        def f(m, batch): return optim.step(schedule, m, gradients(m)), batch["y"]
        def call(f, n): return f(model, {})"""
    with pytest.raises(KeyError, match=r"^the compiled function raised KeyError") as caught:
        run(source, ruda.compile, monkeypatch)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_failed_trace_leaves_no_proxy_in_a_container(device):
    window, table = deque([1]), {}

    def function(x):
        window.appendleft(x * 2)
        table.update(last=x)
        return x.item()

    with pytest.raises(CaptureError):
        ruda.compile(function)(Tensor(1.0, device))
    assert (list(window), table) == ([1], {})


def test_another_threads_writes_are_not_repeated(device):
    state, asks, answers = types.SimpleNamespace(n=0, log=[]), os.pipe(), os.pipe()

    def side():
        while os.read(asks[0], 1) == b"?":
            state.n += 10
            state.log.append("side")
            os.write(answers[1], b"!")

    @ruda.compile
    def function(x):
        state.n += 1
        state.log.append("own")
        os.write(asks[1], b"?")  # the side thread runs once in each trace, and in no replay
        os.read(answers[0], 1)
        return x * 2

    (thread := threading.Thread(target=side)).start()
    try:
        for _ in range(2):
            function(Tensor(1.0, device))
        assert (state.n, state.log) == (22, ["own", "side"] * 2)
        assert function._replays[0].is_spent
    finally:
        os.write(asks[1], b".")
        thread.join()
        for descriptor in (*asks, *answers):
            os.close(descriptor)


def test_a_set_of_parameters_has_one_order_in_every_trace(backend, monkeypatch):
    model = nn.Sequential(*(nn.Linear(2, 2, backend=backend) for _ in "abc"))
    traced = count_traces(monkeypatch)
    total = ruda.compile(lambda m: sum(p.value.sum() for p in {p for _, p in m.named_params()}))
    assert len({total(model).item() for _ in range(40)}) == 1
    assert (len(traced), total.traces) == (4, 1)


def test_a_users_module_with_the_name_of_a_standard_one(device, monkeypatch):
    module = types.ModuleType("this")
    module.__file__ = "/project/this.py"
    monkeypatch.setitem(sys.modules, "this", module)
    exec("S, N = 1.0, 0\ndef f(x):\n    global N\n    N += 1\n    return x * S", vars(module))
    function, x = ruda.compile(module.f), Tensor(1.0, device)
    assert [function(x).item() for _ in range(10)] == [1] * 10
    module.S = 3.0
    assert (function(x).item(), module.N) == (3, 11)
