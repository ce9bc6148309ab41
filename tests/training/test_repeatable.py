"""A GPU's flags can be set and read without one."""

import pytest
import torch
from torch.backends import cuda, cudnn

from tdahub.training.devices import attempt, repeatable
from tdahub.training.workers import Workers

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


def test_attention_has_only_the_kernel_that_a_replay_can_differentiate():
    def kernels():
        fused = [cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled]
        return [cuda.math_sdp_enabled(), any(is_enabled() for is_enabled in fused)]

    for device in ("cuda", "cpu"):
        with repeatable(torch.device(device)):
            assert kernels() == [True, False]
    assert kernels() == [True, True]


def test_an_attempt_lets_a_lack_of_memory_through():
    with attempt(RuntimeError):
        torch.ones(2) @ torch.ones(3)
    with pytest.raises(RuntimeError, match="allocate"), attempt(RuntimeError):
        torch.empty(2**58)


@pytest.mark.parametrize(
    ("device", "count", "expected"),
    [("cuda", None, [1]), ("cuda", 4, [1, 3, 0, 1]), ("cuda:2", 2, [2, 2])],
)
def test_workers_take_the_gpus_of_one_kind_in_turn(device, count, expected, monkeypatch):
    names = ["A100", "A100", "a display's", "A100"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: names[gpu.index])
    assert [gpu.index for gpu in Workers(count).on(torch.device(device))] == expected
