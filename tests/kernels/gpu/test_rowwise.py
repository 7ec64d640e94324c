import pytest
import torch

from steady_kernels import checks
from steady_kernels.checks.harness import live_rows


@pytest.mark.parametrize("width", [24, 1001, 5000])
def test_norms_match_the_reference_and_are_invariant(kernels, width):
    checks.check_norms(kernels, width, rows=5)


@pytest.mark.parametrize("width", [24, 2100])
def test_copy_matches_the_reference(kernels, width):
    checks.check_copy(kernels, width)


def test_these_tests_catch_a_read_out_of_bounds(kernels, on_gpu):
    if on_gpu:
        pytest.skip("only the interpreter's accesses are watched")
    x, index = torch.zeros(4, 8), torch.tensor([2], dtype=torch.int32)

    with pytest.raises(Exception, match="out of bounds"):
        kernels.copy(x[:2], torch.zeros(1, 8), live_rows(kernels, 1), index)
