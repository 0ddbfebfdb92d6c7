"""What version 0.1.0 pickled still opens. `run.pickle` is `first_half()` under that version."""

import pickle
from pathlib import Path

import numpy as np

import ruda
from ruda import Autodiff, NumpyBackend, Tensor, nn, optim


def backward(models):
    x = Tensor(np.linspace(-1, 1, 24).reshape(2, 3, 4), Autodiff(NumpyBackend()))
    loss = (models[2](models[1](models[0](x), x))[0] ** 2).mean()
    return optim.GradientsParams.from_grads(loss.backward(), models)


def first_half():
    ruda.seed(0)
    options = {"backend": Autodiff(NumpyBackend())}
    models = nn.Sequential(
        nn.TransformerEncoder(4, 4, 2, 1, 0.0, rotary=nn.RotaryEncoding(2), **options),
        nn.TransformerDecoder(4, 4, 2, 1, 0.0, norm_first=True, **options),
        nn.BiLstm(4, 2, **options),
    )
    optimizer = optim.OptimizerChoice.left(optim.AdamW()).init(
        groups=[optim.ParamGroup("2", optim.Lamb()), optim.ParamGroup("*.beta", optim.Sgd())],
        grad_clipping=optim.GradientClipping.global_norm(1.0),
        loss_scaler=optim.LossScaler(1.0),
        average=optim.ExponentialMovingAverage(models),
    )
    lr, window = optim.CosineLr(0.01, 9).with_warmup(1), optim.GradientsAccumulator()
    for _ in range(2):
        models = optimizer.step(lr, models, backward(models))
    window.accumulate(models, backward(models))
    return models, optimizer, lr, window, optimizer.to_record(), optim.LBFGS()


def second_half(models, optimizer, lr, window, *_):
    models = optimizer.step(lr, models, window.mean())
    return optimizer.step(lr, models, backward(models)).into_record()


def test_a_pickled_run_goes_on():
    old = pickle.loads(Path(__file__).with_name("run.pickle").read_bytes())
    assert (type(old[1]), type(old[5])) == (optim.OptimizerAdaptor, optim.LBFGS)
    assert old[1].to_record().keys() == old[4].keys()
    got, wanted = second_half(*old), second_half(*first_half())
    for path in wanted:
        np.testing.assert_allclose(got[path], wanted[path], atol=1e-4, err_msg=path)
