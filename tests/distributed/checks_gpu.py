"""GPU tensors, over the stand-in for CuPy: staged through the host, and through a fake NCCL."""

import numpy as np
import pytest

from ruda import Autodiff, CupyBackend, Tensor
from ruda.distributed import NcclCollective, nccl
from ruda.kernel.cuda import gpu
from ruda.optim import Sgd
from tests.distributed import checks_collective, fake_nccl
from tests.distributed.checks_zero import in_stage
from tests.distributed.helpers import Weights, gradients
from tests.gpu import stand_in


def train(collective, backend, stage=1):
    """Only rank 1 has a gradient for `b`. Returns how often the steps waited for the GPU."""
    model, options = in_stage(
        stage, Weights(backend, a=np.full(5, collective.rank), b=0), collective
    )
    optim, size = Sgd(momentum=0.5).init(**options), collective.size
    held = {"a": np.arange(5.0) * size * collective.rank} | [{}, {"b": size}][collective.rank == 1]
    stand_in.counts.clear()
    for _ in range(2):
        model = optim.step(1.0, model, gradients(model, **held))
    waits = stand_in.counts["waits"]
    assert model.a.value.tolist() == [-2.5 * x * sum(range(size)) for x in range(5)]
    assert (model.b.value.item(), (model.b.value * 1).backend) == (-2.5, backend)
    return waits


def check_gpu_tensors_over_the_stand_in(collective, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "library", lambda: stand_in.cupy)
        patch.setattr(nccl, "library", lambda: fake_nccl)
        backend, direct = Autodiff(CupyBackend(collective.local_rank)), NcclCollective()
        assert train(collective, backend) > 0 and not fake_nccl.calls
        assert train(direct, backend) == 0
        assert fake_nccl.calls == {"broadcast": 2, "allReduce": 2, "allGather": 2}
        assert train(direct, backend, 2) == train(direct, backend, 3) == 0
        assert (fake_nccl.calls["allReduce"], fake_nccl.calls["reduceScatter"]) == (2, 4)
        empty, whole = Tensor.zeros(0, backend), Tensor(np.array([1, 2], "int16"), backend)
        assert direct.all_gather(empty).shape == (2, 0)
        assert direct.all_reduce(whole, "sum").tolist() == [2, 4]
        with pytest.raises(ValueError, match="one rank for each GPU"):
            direct.broadcast(Tensor(1, CupyBackend(1 - collective.rank)))
        checks_collective.check_tensors(direct, folder)  # those of the CPU go through MPI
