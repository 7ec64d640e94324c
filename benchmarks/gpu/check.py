"""Checks the GPU back end on this machine's GPU, then times it. With none, it tests itself."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from steady_kernels.backends import BackendError, load_kernels
from steady_kernels.gpu.detect import interpreting, nvidia_gpu_present

TESTS = Path("tests/kernels/gpu")
KERNEL_TESTS = ("model_shapes", "matmul", "attention", "experts", "rowwise", "sampler", "runner")
MOST_PROCESSES = 4  # compiling takes most of the time, and each process some GPU memory
TARGET_GAIN, TARGET_SPEEDS = 2.5, {1: 280, 32: 3600}


def run_pytest(names: tuple[str, ...], *options: str) -> bool:
    files = [str(TESTS / f"test_{name}.py") for name in names]
    # The project's settings name plugins that need not be here.
    quiet = "-q", "--tb=short", "-p", "no:cacheprovider", "-W", "ignore::pytest.PytestConfigWarning"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *quiet, *options, *files],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    summary = done.stdout if done.returncode else done.stdout.splitlines()[-1]
    print(f"{', '.join(names)}: {summary}", flush=True)
    return done.returncode == 0


def check(on_gpu: bool) -> bool:
    print("\nEvery kernel against the reference, invariance, and graphs against eager\n")
    if not on_gpu:
        return run_pytest(KERNEL_TESTS, "-m", "brief")
    with ThreadPoolExecutor(min(MOST_PROCESSES, len(os.sched_getaffinity(0)))) as pool:
        return all(list(pool.map(run_pytest, [(name,) for name in KERNEL_TESTS])))


def measure(kernels: object, on_gpu: bool) -> None:
    # These import Triton, whose mode is only now settled.
    from benchmarks.gpu import attention, decode, matmul
    from benchmarks.gpu.models import LLAMA_8B, SMALL_LLAMA
    from benchmarks.gpu.timing import Bench, print_header, print_row
    from steady_kernels.gpu.backend import TritonKernels

    assert isinstance(kernels, TritonKernels)
    bench = Bench(kernels)
    if on_gpu:
        print("\nLlama-3.1-8B's shapes, with random weights. Memory is the share of its bandwidth.")
        gain = matmul.run(bench, LLAMA_8B, (1, 16, 32, 2048))
        cases = (1, 1, 1024), (1, 1, 32768), (32, 1, 1024), (1, 2048, 2048)
        attention.run(bench, LLAMA_8B, cases)
        speeds = decode.run(bench, LLAMA_8B, tuple(TARGET_SPEEDS), prompt=256, steps=256)
    else:
        gain = matmul.run(bench, SMALL_LLAMA, (1,))
        attention.run(bench, SMALL_LLAMA, ((2, 1, 20), (1, 20, 20)))
        speeds = decode.run(bench, SMALL_LLAMA, (1, 2), prompt=2, steps=1)

    print_header("The targets, which are for an H100.", "what", "target", "measured", "met")
    results: list[tuple[str, float, float | None]] = [("int4 gain", TARGET_GAIN, gain)]
    results += [(f"tokens/s x{n}", target, speeds.get(n)) for n, target in TARGET_SPEEDS.items()]
    for name, target, value in results:
        if on_gpu and value is not None:
            print_row(name, target, f"{value:.2f}", "yes" if value >= target else "no")
        else:
            print_row(name, target, "-", "no GPU")


def main() -> int:
    started, on_gpu = time.monotonic(), nvidia_gpu_present() and not interpreting()
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
        print(
            "No NVIDIA GPU is in use. This runs at small sizes on Triton's interpreter, which "
            "tests the program: its times mean nothing."
        )
    try:
        kernels = load_kernels("cuda")
    except BackendError as error:
        print(error, file=sys.stderr)
        return 1
    print(f"{kernels.numerics}, torch {torch.__version__}", flush=True)
    passed = check(on_gpu)
    measure(kernels, on_gpu)
    where = "this GPU" if on_gpu else "the interpreter, with no GPU"
    outcome = "passed" if passed else "FAILED"
    print(f"\nThe checks {outcome} on {where}, in {time.monotonic() - started:.0f} s.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
