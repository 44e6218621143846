import pytest
import torch
from torch import nn

import trainlib as tl
from trainlib.distributed.batchnorm import sync_batchnorm


@pytest.mark.slow
def test_timms_norms_keep_their_activations():
    timm = pytest.importorskip("timm")
    model, x = timm.create_model("test_efficientnet").eval(), torch.randn(2, 3, 32, 32)
    before, keys = model(x), list(model.state_dict())
    norms = sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    synced = sync_batchnorm(model)
    assert sum(isinstance(module, nn.SyncBatchNorm) for module in synced.modules()) == norms > 0
    assert list(synced.state_dict()) == keys
    torch.testing.assert_close(synced(x), before, rtol=0, atol=0)


def test_a_subclass_with_a_forward_of_its_own_is_refused_by_name():
    class Gated(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).sigmoid()

    with pytest.raises(tl.UserError, match=r"forward of Gated \(1\)"):
        sync_batchnorm(nn.Sequential(nn.Linear(2, 2), Gated(2)))


def test_a_plain_subclass_is_converted_and_a_shared_norm_stays_shared():
    class Slow(nn.BatchNorm1d):
        def __init__(self):
            super().__init__(2, momentum=0.01)

    model = sync_batchnorm(nn.Sequential(norm := Slow().eval(), nn.Sequential(norm)))
    assert type(model[0]) is nn.SyncBatchNorm and model[0] is model[1][0]
    assert model[0].momentum == 0.01 and not model[0].training
