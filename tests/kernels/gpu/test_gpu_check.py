"""`make gpu-check`, from a bare copy of the sources, on a Python with only what it may need."""

import os
import shutil
import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.cluster import ROOT

# numpy is Triton's interpreter's, and the runner's. What tokenizers asks for is for downloads.
WITH_THEIR_NEEDS = ("torch", "triton", "grpcio", "pytest")
BY_THEMSELVES = ("safetensors", "tokenizers", "numpy")
SOURCES = ("Makefile", "pyproject.toml", "benchmarks", "kernels", "services", "tests")


def needs(name):
    yield name
    for needed in map(Requirement, distribution(name).requires or []):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            yield from needs(needed.name)


def bare_python(folder):
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    names = {*BY_THEMSELVES, *(needed for name in WITH_THEIR_NEEDS for needed in needs(name))}
    for package in map(distribution, names):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
    return folder / "bin" / "python"


def test_with_no_gpu_it_says_so_and_runs_through(tmp_path):
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            built = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(ROOT / name, checkout / name, ignore=built)
        else:
            shutil.copy(ROOT / name, checkout)
    environment = {"PATH": os.defpath, "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}

    done = subprocess.run(
        [shutil.which("make"), "gpu-check", f"PYTHON={bare_python(tmp_path / 'python')}"],
        cwd=checkout,
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("No NVIDIA GPU", "2 passed", "torch int4", "SDPA", "tokens/s", "checks passed"):
        assert words in done.stdout
    assert not (checkout / ".venv").exists()
