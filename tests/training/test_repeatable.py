"""A GPU's flags can be set and read without one."""

import pytest
import torch
from torch.backends import cuda, cudnn

from tdahub.training.devices import repeatable

pytestmark = pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="old torch")


@pytest.fixture(autouse=True)
def _defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    cudnn.allow_tf32 = True


def flags():
    return [cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.deterministic]


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("precision", ["none", "tf32", "ieee"])
def test_a_precision_that_the_user_set_is_overruled_and_then_restored(precision, tf32):
    with torch.backends.flags(fp32_precision=precision):
        before = flags()
        with repeatable(torch.device("cuda"), tf32=tf32):
            assert flags() == ["ieee", "tf32" if tf32 else "ieee", True]
        assert flags() == before
    assert cuda.matmul.fp32_precision == "none"


def test_the_older_flags_are_overruled_and_restored_too():
    torch.set_float32_matmul_precision("medium")
    with repeatable(torch.device("cuda")):
        assert not cuda.matmul.allow_tf32
        assert not cudnn.allow_tf32
    assert torch.get_float32_matmul_precision() == "medium"
    assert cudnn.allow_tf32
