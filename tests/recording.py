"""What PyTorch and optax answered, so that a comparison with them also runs where they are missing.

`tests/recorded` has a file for each test module, with the answers that each test got, in order.
Where the library is installed it is asked again, and must still give the recorded answer.
"""

import functools
import gzip
import importlib
import importlib.util
from pathlib import Path

import msgpack
import numpy as np
import pytest

FOLDER = Path(__file__).parent / "recorded"
REMEDY = "If the test has changed, run `make record-oracles`."


def optional(name):
    """The oracle's module, or None if it is not installed."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


@functools.cache
def _answers_in(path):
    return msgpack.unpackb(gzip.decompress(path.read_bytes())) if path.exists() else {}


class Recording:
    """The answers that one test gets. They are the same on every backend."""

    current = None  # None while a test runs that takes the fixture `torch`, and so needs no record
    changed_files = set()  # noqa: RUF012

    def __init__(self, test, is_writing):
        module = test.path.relative_to(test.config.rootpath).with_suffix("")
        self.path = FOLDER / f"{'.'.join(module.parts[1:])}.msgpack.gz"
        backend = getattr(test, "callspec", None) and test.callspec.params.get("make_backend")
        name, _, parameters = test.name.partition("[")
        self.key = f"{name}[{parameters.replace(backend or '', '', 1)}"
        self.is_writing, self.position = is_writing, 0

    def write(self, arrays):
        answers = _answers_in(self.path).setdefault(self.key, [])
        little = [x.astype(x.dtype.newbyteorder("<")) for x in arrays]
        answers[self.position :] = [[(x.dtype.str, x.shape, x.tobytes()) for x in little]]
        self.changed_files.add(self.path)

    def read(self):
        answers = _answers_in(self.path).get(self.key, [])
        if self.position >= len(answers):
            pytest.fail("This answer of the oracle is not recorded. Run `make record-oracles`.")
        answer, self.position = answers[self.position], self.position + 1
        return [np.frombuffer(data, dtype).reshape(shape) for dtype, shape, data in answer]

    @classmethod
    def save(cls):
        for path in cls.changed_files:
            path.parent.mkdir(exist_ok=True)
            packed = msgpack.packb(dict(sorted(_answers_in(path).items())))
            path.write_bytes(gzip.compress(packed, mtime=0))


def answer(library, ask, assert_alike):
    """The arrays that `ask()` returns, or those that it once did if `library` is None.

    `assert_alike(new, old)` allows for the rounding of other CPUs and versions.
    """
    recording = Recording.current
    if library is None:
        if recording.is_writing:
            pytest.fail("Recording needs the oracles: pip install '.[oracles]'")
        return recording.read()
    arrays = [np.asarray(x) for x in ask()]
    if recording is not None:
        if recording.is_writing:
            recording.write(arrays)
        try:
            for new, old in zip(arrays, recording.read(), strict=True):
                assert_alike(new, old)
        except (AssertionError, ValueError) as error:
            pytest.fail(f"The oracle's answer is not the recorded one. {REMEDY}\n{error}")
    return arrays
