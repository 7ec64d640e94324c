import pytest

from steady_kernels.cpu import CpuKernels, supported_isas


@pytest.fixture(scope="session", params=supported_isas())
def each_isa(request):
    return CpuKernels(1, request.param)


@pytest.fixture(scope="session")
def kernels():
    return CpuKernels(1)
