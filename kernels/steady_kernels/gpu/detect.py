"""Finds NVIDIA GPUs, and says by name why one cannot be served. It needs no Triton to do so."""

import ctypes
import importlib.util
import logging
import os
import subprocess
from pathlib import Path

import torch

from steady_kernels.backends import BackendError
from steady_kernels.interface import Kernels

logger = logging.getLogger(__name__)

DEVICE_FILES = Path("/dev")
OLDEST_CAPABILITY = (8, 0)
ON_THE_CPU = "or pass --device cpu to serve on the CPU"


def interpreting() -> bool:
    """Whether Triton will run kernels on the CPU instead of compiling them."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")


def driver_gpu_names() -> list[str]:
    """The GPUs that NVIDIA's driver shows this process, whichever torch is installed."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return _names_behind_a_failing_driver()
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return _names_behind_a_failing_driver()
    names = []
    for index in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode(errors="replace"))
    return names


def _names_behind_a_failing_driver() -> list[str]:
    """A half-upgraded driver fails to start although its GPU is there. Hidden ones don't count."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    nodes = [] if hidden else sorted(DEVICE_FILES.glob("nvidia[0-9]*"))
    return [f"NVIDIA GPU at {node}" for node in nodes]


def nvidia_gpu_present() -> bool:
    return bool(driver_gpu_names())


def load_gpu_kernels(device_index: int = 0) -> Kernels:
    if not interpreting():
        _require_usable_gpu(device_index)
    if importlib.util.find_spec("triton") is None:
        raise BackendError(
            "The GPU back end needs Triton, which is not installed. "
            f"Run pip install 'steadyserve[gpu]', {ON_THE_CPU}."
        )
    from steady_kernels.gpu.backend import TritonKernels
    from steady_kernels.gpu.devices import CudaDevice, InterpretedDevice

    if interpreting():
        logger.warning("TRITON_INTERPRET is set, so the GPU kernels run on the CPU, very slowly")
        return TritonKernels(InterpretedDevice())
    _require_working_toolchain(device_index)
    return TritonKernels(CudaDevice(device_index))


def _require_working_toolchain(index: int) -> None:
    import triton

    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except RuntimeError as error:
        raise BackendError(
            f"torch {torch.__version__} cannot run on the {driver_gpu_names()[index]}: "
            f"{str(error).splitlines()[0]}. Stop what else holds this GPU, install a torch built "
            f"for it, {ON_THE_CPU}."
        ) from error
    try:
        triton.runtime.driver.active.get_current_target()
    except (AssertionError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        raise BackendError(
            f"Triton cannot build its launcher: {str(error).splitlines()[0]}. It needs a C "
            "compiler, Python's headers and a TRITON_CACHE_DIR that it can write. Install them "
            f"(apt install gcc python3-dev), {ON_THE_CPU}."
        ) from error


def _require_usable_gpu(index: int) -> None:
    names = driver_gpu_names()
    if not names:
        raise BackendError(
            "No NVIDIA GPU is visible. Check nvidia-smi, CUDA_VISIBLE_DEVICES and, in a "
            f"container, its --gpus option, {ON_THE_CPU}."
        )
    if index >= len(names):
        raise BackendError(
            f"GPU number {index} is needed, but only {len(names)} can be seen "
            f"({', '.join(names)}). Use a smaller parallel size, or make more GPUs visible."
        )
    name = names[index]
    if torch.version.cuda is None:
        raise BackendError(
            f"This machine has a GPU ({name}), but torch {torch.__version__} was built without "
            f"CUDA. Run pip uninstall torch, then pip install 'steadyserve[gpu]', {ON_THE_CPU}."
        )
    if not torch.cuda.is_available():
        raise BackendError(
            f"torch, built for CUDA {torch.version.cuda}, cannot use the {name}. Update the NVIDIA "
            f"driver (and restart), install a torch built for the driver's CUDA, {ON_THE_CPU}."
        )
    major, minor = torch.cuda.get_device_capability(index)
    if (major, minor) < OLDEST_CAPABILITY:
        raise BackendError(
            f"The {name} has compute capability {major}.{minor}, and Triton needs 8.0 or later. "
            f"Use an Ampere or newer GPU (A10, A100, L4, H100, RTX 30 series), {ON_THE_CPU}."
        )
