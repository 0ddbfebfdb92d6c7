"""The kernel cache and the thread pool, across processes, forks and threads."""

import math
import os
import shutil
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import ruda
from ruda.kernel import disk, notice
from tests.kernel.processes import KERNEL, REPORT, ROOT, TANH, run


@pytest.fixture(scope="module")
def filled(kernels, tmp_path_factory):
    """A cache that two processes filled at once, and what they reported."""
    cache = tmp_path_factory.mktemp("cache")
    with ThreadPoolExecutor() as threads:
        return cache, list(threads.map(run, [REPORT] * 2, [cache] * 2))


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled[0], tmp_path / "cache")


def test_two_processes_on_a_cold_cache(filled):
    assert [report[0] for report in filled[1]] == [TANH, TANH]
    assert max(report[1] for report in filled[1]) > 0
    assert all(file.name.startswith("ruda_") for file in (filled[0] / "kernels").iterdir())


def test_a_second_process_compiles_nothing_and_imports_no_compiler(cache):
    assert run(REPORT, cache) == [TANH, 0, False]


def test_numba_compiles_the_update_and_nothing_else(cache):
    script = "print(json.dumps([[f(), 'numba' in sys.modules] for f in (value, updated)]))"
    assert run(KERNEL + script, cache) == [[TANH, False], [TANH, True]]
    assert run(KERNEL + script, cache) == [[TANH, False], [TANH, False]]


def test_import_and_small_tensors_need_no_compiler(tmp_path):
    script = """
import json, sys, ruda
x = ruda.Tensor([[1.0]], ruda.Autodiff(ruda.NumpyBackend())).require_grad()
(x @ x).tanh().sum().backward()
print(json.dumps([name for name in ("numba", "llvmlite", "cupy") if name in sys.modules]))
"""
    assert run(script, tmp_path) == []
    assert not any(tmp_path.iterdir())


def test_damaged_cache_files_are_replaced(cache):
    emptied, cut, *_ = sorted((cache / "kernels").iterdir())
    emptied.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-4])
    assert run(REPORT, cache) == [TANH, 2, True]
    assert run(REPORT, cache) == [TANH, 0, False]


def test_a_new_version_without_a_writable_home(cache, tmp_path):
    """The changed helper runs, though no folder can be made and the old kernels are at hand."""
    install, home = tmp_path / "install", tmp_path / "home"
    shutil.copytree(ROOT / "ruda", install / "ruda", ignore=shutil.ignore_patterns("__pycache__"))
    helper = install / "ruda/kernel/cpu/native/functions.py"
    helper.write_text(helper.read_text() + '\nOPERATIONS["tanh"] = operator.neg\n')
    files = sorted(install.rglob("*"))
    home.touch()  # permissions do not stop root, but nothing can be made under a file
    homeless = {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
    assert run(REPORT, "", install, **homeless)[0] == -0.5
    assert run(REPORT, cache, install)[0] == -0.5
    assert sorted(install.rglob("*")) == files


FACTS = {
    "python": "sys.version_info = (3, 99, 0, 'final', 0)",
    "free threading": "sys.abiflags = 't'",
    "tuples": "cache.tuple = list; cache._check_object_layout = lambda: None",
    "numpy": "cache.np.__version__ = '9.0'",
    "platform": "sys.platform = 'freebsd14'",
    "cpu": "cache.machine.cpu = lambda cpu=cache.machine.cpu(): (*cpu[:2], cpu[2] + ',-fma')",
    "llvmlite": "import llvmlite; llvmlite.__version__ = '9.0'",
    "numba's variables": "os.environ['NUMBA_OPT'] = '1'",
    "numba's file": "open('.numba_config.yaml', 'w').write('opt: 1')",
}


def test_the_key_covers_what_machine_code_assumes(kernels, tmp_path):
    script = "import json, os, sys\nfrom ruda.kernel.cpu import cache\ncache.machine.cpu()\n"
    script += "def key():\n    return cache._toolchain.__wrapped__().hex()\nkeys = [key()]\n"
    for change in ["os.environ['NUMBA_NUM_THREADS'] = '3'", *FACTS.values()]:
        script += f"{change}\nkeys.append(key())\n"
    keys = run(script + "print(json.dumps(keys))", tmp_path, tmp_path, PYTHONPATH=str(ROOT))
    assert keys[0] == keys[1]
    assert len(set(keys)) == 1 + len(FACTS)


@pytest.mark.skipif(os.name != "posix", reason="needs the POSIX user database")
@pytest.mark.parametrize("chosen", ["", "~/kernels"])
def test_a_user_without_a_home_folder_gets_no_cache(tmp_path, chosen):
    script = """
import os, pwd
for name in ("HOME", "XDG_CACHE_HOME"):
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
"""
    assert run(script + REPORT, chosen, tmp_path, PYTHONPATH=str(ROOT))[0] == TANH
    assert not any(tmp_path.iterdir())


def test_the_chosen_folder_may_begin_with_a_tilde(monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("RUDA_CACHE_DIR", "~/chosen")
    assert disk.cached("name", lambda: b"code") == disk.cached("name", bytes) == b"code"
    assert [file.name for file in (tmp_path / "chosen/kernels").iterdir()] == ["name"]


def test_kernels_call_the_c_library_whatever_else_has_its_names(cache):
    script = """
import ctypes, llvmlite.binding
wrong = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(lambda x: 7.0)
llvmlite.binding.add_symbol("sinf", ctypes.cast(wrong, ctypes.c_void_p).value)
print(ruda.Tensor.full(40_000, 0.5, ruda.NumpyBackend()).sin().numpy().item(-1))
"""
    cold, warm = (run(KERNEL + script, cache) for _ in range(2))
    assert cold == warm == pytest.approx(math.sin(0.5))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kernels_run_in_forked_children(cache):
    script = """
import multiprocessing
first = value()
with multiprocessing.get_context("fork").Pool(2) as children:
    print(json.dumps([first, *children.map(value, [0.5, -0.5] * 4), value()]))
"""
    assert run(KERNEL + script, cache) == [TANH, *[TANH, -TANH] * 4, TANH]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles(kernels, tmp_path):
    script = """
import faulthandler, os, threading, time
importing, forking = threading.Event(), threading.Event()
class Finder:
    def find_spec(self, name, *rest):
        if name == "numba.core":
            importing.set()
            forking.wait()
            time.sleep(0.2)  # for the other hooks to take their locks
sys.meta_path.insert(0, Finder())
os.register_at_fork(before=forking.set)
faulthandler.dump_traceback_later(120, exit=True)
threading.Thread(target=updated).start()
importing.wait()
if not os.fork():
    os._exit(value() != 0.4621)
print(json.dumps([os.wait()[1], value()]))
"""
    assert run(KERNEL + script, tmp_path) == [0, TANH]


def test_idle_workers_go_to_sleep(cache):
    script = """
import time
from ruda.kernel.cpu import program
value()
for _ in range(2000):
    if not program._pool.state[program.AWAKE]:
        break
    time.sleep(0.01)
print(json.dumps([len(program._pool.gates), bool(program._pool.state[program.AWAKE]), value()]))
"""
    assert run(KERNEL + script, cache) == [1, False, TANH]


def test_a_process_that_can_start_no_thread(cache):
    script = """
import _thread
def refuse(*args):
    raise RuntimeError("can't start new thread")
_thread.start_new_thread = refuse
"""
    assert run(script + REPORT, cache) == [TANH, 0, False]


def test_two_threads_train_at_once():
    backend = ruda.Autodiff(ruda.NumpyBackend())
    x = ruda.Tensor.random((256, 256), ruda.Distribution.uniform(-0.1, 0.1), backend)

    def train(start):
        weight = ruda.Tensor.full((256, 256), start, backend)
        for _ in range(30):
            weight = weight.detach().require_grad()
            weight = weight - weight.grad((((x @ weight).tanh() - x) ** 2).backward()) * 0.1
        return weight.numpy().tobytes()

    with ThreadPoolExecutor() as threads:
        together = list(threads.map(train, [0.1, -0.2]))
    assert together == [train(0.1), train(-0.2)]


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [8, 16])
def test_random_programs_at_either_vector_width(kernels, lanes, tmp_path):
    script = f"""
from ruda.kernel.cpu import machine
machine.lanes = lambda: {lanes}
import ruda
from tests.kernel import programs
for kind in programs.KINDS:
    for seed in range(20):
        programs.check_plan(ruda.NumpyBackend(), *kind(seed))
from ruda.kernel.cpu.native.vectors import LANES
print(LANES)
"""
    assert run(script, tmp_path) == lanes


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_is_announced_once_and_only_on_a_terminal(
    monkeypatch, capsys, is_terminal
):
    clock = [1000.0]
    for name, value in {"_spent": 0.0, "_last_end": 0.0, "_has_told": False}.items():
        monkeypatch.setattr(notice, name, value)
    monkeypatch.setattr(notice, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)

    def compile_kernels(count, pause):
        for _ in range(count):
            with notice.compiling():
                clock[0] += 0.5
            clock[0] += pause
        return capsys.readouterr().err.count("compiling kernels")

    assert compile_kernels(20, pause=60) == compile_kernels(5, pause=0.1) == 0
    assert compile_kernels(20, pause=0.1) == is_terminal


def test_no_worker_sleeps_in_the_middle_of_a_program(cache):
    script = """
import threading, time, numpy as np
from ruda.kernel.cpu import program
WAIT = '''
from ruda.kernel.cpu.native.threads import read, swap
def kernel(args, arrays, task):
    swap(data(arrays, 0), 0, 1)
    while not read(data(arrays, 0), 1):
        swap(data(arrays, 0), 0, 1)
'''
flags, waiting = np.zeros(2, "int64"), program.Program([program.Native(WAIT, [], 1)])
threading.Thread(target=waiting, args=[(flags,)]).start()
while not flags[0]:
    time.sleep(0.01)
value()
time.sleep(0.2)  # far longer than a worker waits for work
was_awake, flags[1] = bool(program._pool.state[program.AWAKE]), 1
print(json.dumps(was_awake))
"""
    assert run(KERNEL + script, cache)
