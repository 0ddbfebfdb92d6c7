"""The benchmark's models are the same in ruda and in PyTorch, down to their gradients."""

import numpy as np
import pytest

from benchmarks.workloads import ruda_models
from benchmarks.workloads.specs import Spec
from ruda import Autodiff, NumpyBackend, Tensor
from ruda.optim import GradientsParams
from tests.oracles import assert_close, normal

SPECS = [
    Spec("gpt", 2, (1, 12, 3, 11, 150)),
    Spec("encoder", 3, (1, 12, 3, 11, 40, 2, 4)),
    Spec("mobile", 3, (23, 9, 4)),
    Spec("deep", 4, (45, 3, 4)),
    Spec("unet", 2, (12, 6, 2)),
    Spec("lstm", 13, (20, 7, 3, 19)),
    Spec("gru", 5, (20, 7, 3, 19)),
    Spec("table", 5, (3, 50, 4, 3)),
    Spec("decode", 3, (19, 45, 2)),
]


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.kind)
def test_against_torch_in_float64(torch, spec):
    from benchmarks.workloads import torch_models

    backend, x = Autodiff(NumpyBackend(float_dtype="float64")), spec.data()[0]
    model, x = ruda_models.build(spec, backend), x.astype("float64") if x.dtype.kind == "f" else x
    peer = torch_models.KINDS[spec.kind](*spec.sizes).double()
    weights = ruda_models.pytorch_weights(model)
    peer.load_state_dict({path: torch.tensor(np.array(value)) for path, value in weights.items()})
    y, expected = model(Tensor(x, backend)), peer(torch.tensor(x))
    assert_close(y, expected.detach(), 1e-9)
    gradient = normal(*y.shape, dtype="float64")
    expected.backward(torch.tensor(gradient))
    grads = GradientsParams.from_grads(y.backward(gradient=gradient), model)
    by_id = {param.id: grads.get(param.id) for _, param in model.named_params()}
    found = ruda_models.pytorch_weights(model.with_values(by_id))
    for path, param in peer.named_parameters():
        assert_close(found[path], param.grad, 1e-9)


@pytest.mark.slow
def test_the_gpus_benchmarks_run_on_the_cpu_and_keep_to_their_time(torch, capsys):
    from benchmarks import gpu

    trial = ["--device", "cpu", "--only", "tiny", "--precisions", "bfloat16"]
    assert gpu.main(trial) == 0
    name, precision, *figures = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (name, precision, len(figures)) == ("tiny", "bfloat16", 5) and min(map(float, figures))
    assert gpu.main([*trial, "--minutes", "0.001"]) == 1
    assert "No time was left for: tiny in bfloat16." in capsys.readouterr().out
