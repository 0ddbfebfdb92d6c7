"""Plans, their caches and the pool stay within bounds, in bytes and in the work of planning."""

import gc
import random
import sys
import tracemalloc

import numpy as np
import pytest

import ruda
from ruda import NumpyBackend, Tensor, nn
from ruda.backend import plan_cache
from ruda.kernel.arena import Arena
from ruda.kernel.cpu import buffers
from ruda.tensor.dtypes import FLOAT32
from tests.kernel.processes import run
from tests.oracles import normal

BACKEND = ruda.Autodiff(NumpyBackend())


def held_after(function):
    """The bytes that `function` leaves allocated, apart from the pool's spare blocks."""
    tracemalloc.start()
    try:
        function()
        gc.collect()
        buffers.give_back()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def with_gradient(layer, x):
    x = x.detach().require_grad()
    return x.grad((layer(x) ** 2).sum().backward())


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(2, 3, 3, backend=BACKEND), (1, 2, 200_000)),
    "conv2d": (lambda: nn.Conv2d(2, 3, 3, padding=1, backend=BACKEND), (1, 2, 450, 450)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 3, 3, 2, backend=BACKEND), (1, 2, 450, 450)),
    "pooling": (lambda: nn.Sequential(nn.MaxPool2d(2), nn.AvgPool2d(2)), (1, 2, 448, 448)),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_no_plan_holds_a_table_as_large_as_its_image(name, compiled):
    make, shape = LAYERS[name]
    layer, function = make(), ruda.compile(with_gradient, enabled=compiled)
    first, second = (Tensor(normal(*shape[:-1], shape[-1] + more), BACKEND) for more in (0, 12))
    function(layer, first)
    held = held_after(lambda: function(layer, second))
    assert held < 450 * 450 * 2  # a table would take 8 bytes for each pixel


def test_no_plan_holds_a_table_as_large_as_its_batch():
    first, second = (Tensor(normal(n, 2, 2), NumpyBackend()) for n in (100_000, 100_001))
    first @ first
    assert held_after(lambda: second @ second) < 100_000


@pytest.mark.parametrize("fused", [False, True])
def test_all_plans_share_one_budget(monkeypatch, fused):
    monkeypatch.setattr(plan_cache, "BUDGET", 2**19)
    device, weight = NumpyBackend(), Tensor(normal(40, 40), NumpyBackend())

    def function(x):
        return [nn.softmax(x @ weight if x.backend is device else x)]

    functions = [device._fuse(function) if fused else function for _ in range(3)]

    def many_shapes():
        for size in range(40, 340):
            functions[size % 3](Tensor.ones((size, 40), device))

    many_shapes()  # fills the caches of shapes, which are bounded by their number of entries
    assert 0.3 * plan_cache.BUDGET < held_after(many_shapes) < 1.5 * plan_cache.BUDGET


def test_plans_are_counted_with_their_constants_and_the_latest_is_always_kept(monkeypatch, device):
    monkeypatch.setattr(plan_cache, "BUDGET", 2**20)
    planned = []

    def function(x):
        planned.append(x.size)
        return [x + Tensor(np.ones(x.size, "float32"), x.backend)]

    fused, large = device._fuse(function), 300_000
    for size in (1, 2, 1, 2, large, large, large + 1, large, large + 1, 1):
        assert fused(Tensor.ones(size, device))[0].numpy().tolist() == [2] * size
    assert planned == [1, 2, large, large + 1, 1]


@pytest.fixture
def spare(monkeypatch):
    """An empty pool whose seconds pass by hand, and a function that counts its spare blocks."""
    tick = buffers._tick
    monkeypatch.setattr(buffers, "_tick", lambda: None)
    gc.collect()
    buffers.give_back()

    def after(seconds, between=lambda: None):
        for _ in range(seconds):
            between()
            tick()
        return sum(map(len, buffers._free.values()))

    return after


def test_an_idle_pool_gives_its_spare_memory_back(spare):
    kept, dropped = (Tensor(np.full(100_000, value), NumpyBackend()) for value in (1.0, 2.0))
    del dropped
    assert spare(buffers.IDLE_POOL) == 1
    assert spare(1) == 0
    assert kept.numpy().tolist() == [1] * 100_000


def test_a_busy_pool_keeps_what_it_uses(spare):
    def work():
        buffers.empty((100_000,), FLOAT32)

    together = [buffers.empty((size,), FLOAT32) for size in (100_000, 300_000)]
    together.clear()
    assert spare(buffers.IDLE_BLOCK, work) == 2
    assert spare(1, work) == 1


def test_the_pool_may_change_during_a_garbage_collection(spare):
    arrays = [buffers.empty((20_000,), FLOAT32) for _ in range(50)]
    del arrays[0]

    def lease(*_):
        arrays.append(buffers.empty((20_000,), FLOAT32))

    pairs = [(at, at) for at in range(5000)]  # Python's spare tuples would start no collection
    thresholds = gc.get_threshold()
    gc.callbacks.append(lease)
    gc.set_threshold(10)
    try:
        buffers._forget_ended()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(lease)
    del pairs


MEMORY = """
import json, resource, time
import numpy as np
import ruda
from ruda import Tensor
from ruda.kernel.cpu import buffers
device, MB = ruda.NumpyBackend(), 2**20
def megabytes(column):
    return int(open("/proc/self/statm").read().split()[column]) * resource.getpagesize() // MB
def fill_pool(blocks):
    ones = np.broadcast_to(np.float32(1), 60 * MB // blocks)
    return len([Tensor(ones, device) for _ in range(blocks)])
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@on_linux
def test_the_system_gets_idle_memory_back(tmp_path):
    script = """
before = megabytes(1)
fill_pool(30), buffers.give_back(), fill_pool(60)  # the second time, from malloc's heap
held = megabytes(1) - before
for _ in range(2000):
    if megabytes(1) - before < 20:
        break
    time.sleep(0.05)
print(json.dumps([held, megabytes(1) - before]))
"""
    held, left = run(MEMORY + script, tmp_path)
    assert held > 200 and left < 20


@on_linux
def test_the_pools_clock_does_not_run_on_a_mock_of_sleep(tmp_path):
    script = """
import threading
ticked, naps = threading.Event(), []
buffers._tick, time.sleep = ticked.set, naps.append
fill_pool(6)
print(json.dumps([ticked.wait(100), naps[:1]]))
"""
    assert run(MEMORY + script, tmp_path) == [True, []]


@on_linux
def test_a_forked_child_gives_back_what_it_inherits(tmp_path):
    script = """
import os
before = megabytes(1)
kept, dropped = (Tensor(np.broadcast_to(np.float32(1), n * MB), device) for n in (1, 30))
fill_pool(6)
if os.fork():
    raise SystemExit(os.wait()[1] != 0)
del dropped
fill_pool(6)
for _ in range(400):
    if megabytes(1) - before < 20:
        break
    time.sleep(0.05)
print(json.dumps([megabytes(1) - before < 20, kept.numpy().sum().item() / MB]))
"""
    assert run(MEMORY + script, tmp_path) == [True, 1]


@on_linux
def test_a_failed_allocation_empties_the_pool_and_tries_again(tmp_path):
    script = """
import os, ruda.record
buffers._tick = lambda: None
ones = np.broadcast_to(np.float32(1), 40 * MB)
x, y = Tensor.ones(1, device).broadcast_to(ones.shape), Tensor.ones((2, 1), device)
recorder, path = ruda.record.MsgpackRecorder(), os.environ["RUDA_CACHE_DIR"] + "/x.ruda"
recorder.save({"x": ones}, path)
def beyond_the_pool():
    buffers.LARGEST = 100 * MB
    return Tensor(ones[1:], device)
requests = [
    lambda: Tensor(ones, device),
    lambda: x + x,
    lambda: x % 2.0,
    lambda: Tensor.ones(ones.shape, device),
    lambda: y.broadcast_to(2, 20 * MB).flatten(),
    lambda: ruda.compile(lambda x: x * 2.0)(x),
    lambda: np.array(x),
    lambda: np.from_dlpack(x),
    lambda: Tensor([ones[: 20 * MB]] * 2, device),
    lambda: recorder.load(path)["x"],
    beyond_the_pool,
]
sizes = []
for request in requests:
    buffers._peak = 2**40  # so that the pool has no other reason to shrink
    fill_pool(6)
    resource.setrlimit(resource.RLIMIT_AS, ((megabytes(0) + 100) * MB, -1))
    sizes.append(round(request().size / MB))
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    buffers.give_back()
print(json.dumps(sizes))
"""
    assert run(MEMORY + script, tmp_path, RUDA_JIT="0") == [40] * 11


@on_linux
@pytest.mark.parametrize("first", ["", "machine.llvm()"])
def test_the_pool_makes_room_for_the_compiler(kernels, tmp_path, first):
    script = f"""
from ruda.kernel.cpu import machine
buffers._tick = lambda: None
x = Tensor(np.zeros(40_000), device)
{first}
ones = np.broadcast_to(np.float32(1), 200 * MB)
Tensor(ones, device)
resource.setrlimit(resource.RLIMIT_AS, ((megabytes(0) + 20) * MB, -1))
print(x.exp().numpy().item(-1))
"""
    assert run(MEMORY + script, tmp_path) == 1


def test_blocks_of_an_arena_never_overlap_and_gaps_are_joined():
    rng, arena, live, most = random.Random(0), Arena(), {}, 0
    for _ in range(3000):
        if live and rng.random() < 0.5:
            start = rng.choice(list(live))
            arena.give_back(start, live.pop(start))
            continue
        size = rng.randint(1, 50)
        start = arena.take(size)
        assert all(start + size <= other or other + n <= start for other, n in live.items())
        assert start + size <= arena.peak
        live[start] = size
        most = max(most, sum(live.values()))
    for block in live.items():
        arena.give_back(*block)
    assert arena.peak < 1.5 * most
    assert arena.take(arena.peak) == 0


def long_lived_temporaries(*xs):
    forward = [xs[0]]
    for x in xs:
        forward.append(forward[-1] @ x)
    backward = [forward.pop()]
    while forward:
        backward.append(backward[-1] @ forward.pop())
    return backward


def lines_run(function):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(tracer)
    return count


@pytest.mark.parametrize(
    "function",
    [
        long_lived_temporaries,
        lambda *xs: [x + 1.0 for x in xs],
        lambda *xs: [x.argsort(0) for x in xs],
    ],
)
def test_planning_grows_linearly(device, function):
    def lines(count):
        xs = [Tensor(np.eye(2), device) for _ in range(count)]
        return lines_run(lambda: device._fuse(function)(*xs))

    lines(2)
    assert lines(500) < 10.5 * lines(50)
