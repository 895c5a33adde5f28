"""What a build does round an encoder on a GPU. Where there is none, the device is pretended."""

from contextlib import nullcontext

import pytest
import torch

from tests.gpu import needs_cuda
from wds_build.encoders.protocol import is_out_of_memory
from wds_build.run.devices import GpuEncoder
from wds_load import DatasetError

CUBLAS_FAILURE = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


@pytest.fixture
def any_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)


@pytest.fixture
def tf32_allowed():
    """As in a training script that calls `build`."""
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def on_gpu(encode, dtype="float32"):
    return GpuEncoder(lambda device, dtype: encode, "cuda:0", dtype)


def settings(_images=None):
    """Whether convolutions and matrix products may use TF32, and attention cuDNN."""
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    if hasattr(cudnn, "conv"):
        tf32 = [switch.fp32_precision == "tf32" for switch in (cudnn.conv, cuda.matmul)]
    else:
        tf32 = [cudnn.allow_tf32, cuda.matmul.allow_tf32]
    return [*tf32, cuda.cudnn_sdp_enabled()]


def failing(message):
    def fail(*_):
        raise RuntimeError(message)

    return fail


@pytest.mark.parametrize(("dtype", "tf32"), [("float32", False), ("bfloat16", True)])
def test_settings_change_only_for_the_length_of_a_pass(any_gpu, tf32_allowed, dtype, tf32):
    assert on_gpu(settings, dtype)([]) == [tf32, tf32, False]
    assert settings() == [True, True, True]
    with pytest.raises(RuntimeError, match="a fault"):
        on_gpu(failing("a fault"), dtype)([])
    assert settings() == [True, True, True]
    # These raise if the older and the newer settings are left at odds.
    assert torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "high"


@needs_cuda
def test_float32_on_a_gpu_is_not_tf32(tf32_allowed):
    torch.manual_seed(0)
    pixels, kernel = torch.randn(4, 128, 64, 64), torch.randn(128, 128, 3, 3)

    def layers(x, weight):
        convolved = torch.nn.functional.conv2d(x, weight, padding=1).flatten(2)
        return weight[:, :, 0, 0].contiguous() @ convolved

    exact = layers(pixels.double(), kernel.double())

    def error(_images=None):
        return (layers(pixels.cuda(), kernel.cuda()).cpu() - exact).norm() / exact.norm()

    assert on_gpu(error)([]) < 1e-5
    if torch.cuda.get_device_capability() >= (8, 0):
        assert error() > 1e-4


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError(CUBLAS_FAILURE), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (ValueError("out of memory"), False),
    ],
)
def test_failed_allocations_are_told_from_other_errors(error, expected):
    assert is_out_of_memory(error) is expected


@needs_cuda
def test_a_real_failed_allocation_is_recognised():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
    assert is_out_of_memory(raised.value)


def test_a_failed_allocation_while_loading_names_the_device(any_gpu):
    with pytest.raises(DatasetError, match="cuda:0 has too little free memory"):
        GpuEncoder(failing(CUBLAS_FAILURE), "cuda:0", "bfloat16")
    with pytest.raises(RuntimeError, match="a fault"):
        GpuEncoder(failing("a fault"), "cuda:0", "bfloat16")


def test_the_pass_after_a_failed_allocation_starts_with_torchs_cache_freed(any_gpu, monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("freed"))

    def encode(images):
        events.append(len(images))
        if len(images) > 1:
            raise RuntimeError(CUBLAS_FAILURE)

    encoder = on_gpu(encode)
    with pytest.raises(RuntimeError, match="CUBLAS"):
        encoder(["first", "second"])
    encoder(["first"])
    encoder(["second"])
    assert events == [2, "freed", 1, 1]
