"""A load holds little besides the model, and nothing that it shares can change."""

import gc
import os
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

from ruda import Autodiff, Module, NumpyBackend, Param, Tensor, nn
from ruda.kernel.cpu import buffers
from ruda.module import ForeignLayout, ModuleRecord
from ruda.optim import GradientsParams, Sgd
from ruda.record import MsgpackRecorder, RecorderError, SafetensorsRecorder
from tests.module.helpers import Holder, assert_identical, param, values
from tests.record.helpers import module_tree, safetensors_file, values_of
from tests.record.samples import awkward_arrays

PYTORCH, INDEX = SafetensorsRecorder(layout="pytorch"), "model.safetensors.index.json"
ROWS, WIDTH = 2**13, 2**9


class Language(Module):
    """Its embedding is half of it, and comes last."""

    def __init__(self, dtype="float32"):
        backend = Autodiff(NumpyBackend(float_dtype=dtype))
        self.layers = [nn.Linear(WIDTH, 2 * WIDTH, bias=False, backend=backend) for _ in range(8)]
        self.tokens = nn.Embedding(ROWS, WIDTH, backend=backend)


@pytest.fixture(scope="module")
def source():
    """With whole numbers that bfloat16 holds."""
    draw = np.random.default_rng(0).integers
    shapes = {f"layers.{at}.weight": (WIDTH, 2 * WIDTH) for at in range(8)}
    shapes["tokens.weight"] = ROWS, WIDTH
    arrays = {path: draw(-100, 100, shape).astype("float32") for path, shape in shapes.items()}
    return Language().load_record(module_tree(arrays))


CALLS = {
    "load_file": lambda model, path, recorder: model.load_file(path, recorder),
    "by content": lambda model, path, recorder: model.load_file(path),
    "load_partial": lambda model, path, recorder: model.load_partial(path, recorder=recorder)[0],
    "load_record": lambda model, path, recorder: model.load_record(recorder.load(path)),
    "partial record": lambda model, path, recorder: model.load_partial(recorder.load(path))[0],
}


@pytest.mark.parametrize(
    ("call", "name", "recorder", "dtype"),
    [
        *((call, "model", PYTORCH, "float32") for call in CALLS),
        ("load_file", "model", PYTORCH, "bfloat16"),
        ("load_file", "model", SafetensorsRecorder("bfloat16", layout="pytorch"), "float32"),
        ("load_record", "model", SafetensorsRecorder("bfloat16", layout="pytorch"), "bfloat16"),
        ("load_file", INDEX, SafetensorsRecorder(max_shard_bytes=2**23), "float32"),
        ("by content", "model", MsgpackRecorder(), "float32"),
    ],
)
def test_building_and_loading_allocate_little_more_than_the_model(
    source, call, name, recorder, dtype, tmp_path
):
    source.save_file(tmp_path / name, recorder)
    gc.collect()
    buffers.give_back()  # a spare block would hide an allocation
    tracemalloc.start()
    try:
        model = CALLS[call](Language(dtype), tmp_path / name, recorder)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    size = model.num_params() * model.tokens.weight.value.dtype.itemsize
    assert size <= peak <= 1.25 * size
    assert_identical(model.astype("float32"), source)


@pytest.mark.parametrize("held", ["tree", "array", "view", "base", "record"])
def test_an_array_that_somebody_holds_is_copied(held):
    backend, arrays = Autodiff(NumpyBackend()), [np.ones(2**20, np.float32)]
    model = Holder(w=nn.Initializer.zeros().init(2**20, backend))
    if held in ("tree", "record"):
        tree = module_tree({"w": arrays.pop()})
        tree = ModuleRecord.from_tree(tree) if held == "record" else tree
        model = model.load_record(tree)
        arrays.append(tree["w"] if held == "record" else values_of(tree)["w"])
    elif held == "view":
        arrays.append(arrays[0][:])
        model = model.load_record(module_tree({"w": arrays.pop(0)}))
    else:
        model = model.load_record(module_tree({"w": arrays[0][:] if held == "base" else arrays[0]}))
    arrays[0][:] = 2
    assert (model.w.value.numpy() == 1).all()


def test_two_weights_from_one_array_train_apart():
    backend, zeros = Autodiff(NumpyBackend()), nn.Initializer.zeros()
    model = Holder(a=zeros.init(2**20, backend), b=zeros.init(2**20, backend))
    model = model.load_record(module_tree({"a": np.ones(2**20, np.float32)}, ties={"b": "a"}))
    optim = Sgd().init(donate=True)
    for _ in range(3):
        model = optim.step(1, model, GradientsParams.from_grads(model.a.value.backward(), model))
    assert (model.a.value.numpy() == -2).all() and (model.b.value.numpy() == 1).all()


def test_weights_and_trees_outlive_their_file(source, tmp_path):
    source.save_file(path := tmp_path / "model", PYTORCH)
    model, tree = Language().load_file(path), PYTORCH.load(path)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_identical(model, source)
    assert_identical(Language().load_record(tree), source)
    assert_identical(Language().load_record(tree), source)


def test_awkward_arrays_load_from_a_file_as_from_its_tree(backend, tmp_path):
    SafetensorsRecorder().save(module_tree(awkward_arrays()), path := tmp_path / "model")
    tree = SafetensorsRecorder().load(path)
    arrays = values_of(tree)
    model = Holder(**{k: param(np.zeros_like(x), backend, x.dtype) for k, x in arrays.items()})
    assert_identical(values(model.load_file(path)), arrays)


@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (2, 3, 4), (700, 300), (200_000, 2)])
def test_a_transposed_field_of_any_shape_is_read_in_blocks(backend, shape, tmp_path):
    class Flipped(Holder):
        def foreign_layout(self, layout):
            return ForeignLayout(transpose=["w"])

    array = np.random.default_rng(0).normal(size=shape)
    safetensors.numpy.save_file({"w": array.T.copy()}, tmp_path / "model")
    model = Flipped(w=Param(Tensor.zeros(shape, backend))).load_file(tmp_path / "model", PYTORCH)
    assert_identical(model.w.value, array.astype("float32"))


def test_a_tie_that_is_stored_twice_must_agree_to_its_last_value(backend, tmp_path):
    weight, array = nn.Initializer.zeros().init(2**18, backend), np.ones(2**18, np.float32)
    model, path = Holder(a=weight, b=weight), tmp_path / "model"
    safetensors.numpy.save_file({"a": array, "b": array}, path)
    assert_identical(model.load_file(path).b.value, array)
    safetensors.numpy.save_file({"a": array, "b": np.append(array[1:], np.float32(2))}, path)
    with pytest.raises(RecorderError, match="tied here, but differ"):
        model = model.load_file(path)


def test_a_late_failure_leaves_the_module_as_it_was(backend, tmp_path):
    ones = nn.Initializer.ones()
    model = Holder(a=ones.init(2, backend), b=ones.init(2**18, backend)).astype("float16")
    arrays = {"a": np.zeros(2), "b": np.append(np.zeros(2**18 - 1), 1e6)}
    safetensors.numpy.save_file(arrays, tmp_path / "model")
    with pytest.raises(RecorderError, match="b has values that do not fit float16"):
        model = model.load_file(tmp_path / "model")
    assert all((array == 1).all() for array in values(model).values())


def loading_during(change, path):
    """Load two weights, and call `change` between them."""

    def changing(tensor):
        change()
        return tensor

    backend = NumpyBackend()
    first, second = (nn.Initializer.zeros().init(2**12, backend) for _ in range(2))
    return values(Holder(a=first.load_mapper(changing), b=second).load_file(path))


def filled(value):
    return module_tree(dict.fromkeys("ab", np.full(2**12, value, np.float32)))


def test_a_save_during_a_load_does_not_mix_with_it(tmp_path):
    SafetensorsRecorder().save(filled(1), path := tmp_path / "model")
    loaded = loading_during(lambda: SafetensorsRecorder().save(filled(2), path), path)
    assert_identical(loaded, values_of(filled(1)))


@pytest.mark.parametrize("name", ["model.safetensors", INDEX])
@pytest.mark.parametrize("end", [None, -5], ids=["overwritten", "truncated"])
def test_a_file_that_is_written_to_during_a_load_is_an_error(name, end, tmp_path):
    SafetensorsRecorder().save(filled(1), tmp_path / name)
    (file,) = tmp_path.glob("*.safetensors")
    os.utime(file, (0, 0))
    with pytest.raises(RecorderError, match="changed while it was being read"):
        loading_during(lambda: file.write_bytes(file.read_bytes()[:end]), tmp_path / name)


def test_a_tensor_that_is_left_out_may_have_any_dtype():
    header = {
        "scale": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]},
        "w": {"dtype": "U8", "shape": [1], "data_offsets": [1, 2]},
    }
    tree = SafetensorsRecorder(name_table={"scale": None}).loads(safetensors_file(header, b"\1\7"))
    assert_identical(values_of(tree), {"w": np.array([7], np.uint8)})


@pytest.mark.parametrize(
    ("offsets", "size"),
    [([0, 1, 1, 2], 3), ([0, 1, 1, 2], 1), ([0, 1, 0, 1], 1), ([0, 1, 2, 3], 3), ([1, 0, 0, 1], 1),
     ([-1, 0, 0, 1], 1), ([0, 2, 2, 3], 3)],
)  # fmt: skip
def test_offsets_that_the_library_refuses_are_refused(offsets, size):
    places = {"a": offsets[:2], "b": offsets[2:]}
    header = {k: {"dtype": "U8", "shape": [1], "data_offsets": x} for k, x in places.items()}
    data = safetensors_file(header, bytes(size))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load(data)
    with pytest.raises(RecorderError, match="truncated, damaged or not safetensors"):
        SafetensorsRecorder().loads(data)


def test_overrides_get_ordinary_arrays(tmp_path):
    class Negating(SafetensorsRecorder):
        def load(self, path):
            return module_tree({k: -x for k, x in values_of(super().load(path)).items()})

    class Doubling(Holder):
        def load_record(self, record, keep_ids=True):
            doubled = module_tree({k: 2 * x for k, x in values_of(record).items()})
            return super().load_record(doubled, keep_ids)

    SafetensorsRecorder().save(module_tree({"w": np.ones(1)}), path := tmp_path / "model")
    weight = param([0.0], NumpyBackend())
    assert Holder(w=weight).load_file(path, Negating()).w.value.item() == -1
    assert Doubling(w=weight).load_file(path).w.value.item() == 2


def test_load_partial_takes_a_recorder_only_with_a_path():
    with pytest.raises(TypeError, match="a recorder needs a path"):
        Holder().load_partial(module_tree({}), recorder=PYTORCH)


def test_load_partial_warns_of_a_recorder_in_the_place_of_keep_ids(tmp_path):
    layer = nn.Linear(2, 2, backend=NumpyBackend())
    layer.save_file(path := tmp_path / "layer.safetensors", PYTORCH)
    with pytest.warns(UserWarning, match="is not used; write recorder="):
        _ = layer.load_partial(path, PYTORCH)


def test_a_tie_whose_places_have_the_same_bits_in_two_dtypes_is_refused():
    param, ones = nn.Initializer.zeros().init(2, NumpyBackend()), np.ones(2, np.float32)
    with pytest.raises(RecorderError, match="tied here, but differ"):
        _ = Holder(a=param, b=param).load_record(module_tree({"a": ones, "b": ones.view("int32")}))
