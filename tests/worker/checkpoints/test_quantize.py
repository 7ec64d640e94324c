import pytest
import torch
from safetensors.torch import save_file

from steady_worker.checkpoints import quantize as module
from steady_worker.checkpoints.checkpoint import MADE_AT_LOAD
from steady_worker.checkpoints.quantize import quantize
from steady_worker.checkpoints.safetensors_file import read_header


def store(folder, values):
    save_file({"w": values}, folder / "w.safetensors")
    return read_header(folder / "w.safetensors")["w"]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def relative_error(weight, values):
    return (weight.dequantize() - values).square().mean() / values.square().mean()


# On this noise, sending each group's peak to -8 gives 0.0074.
@pytest.mark.parametrize(("name", "limit"), [("int4", 0.0069), ("int8", 6e-5), ("fp8", 8e-4)])
@pytest.mark.parametrize("inputs", [1024, 1000])
def test_the_error_is_small_and_bfloat16_holds_the_scales(tmp_path, name, limit, inputs):
    values = noise(300, inputs)
    weight = quantize(store(tmp_path, values), MADE_AT_LOAD[name])
    assert relative_error(weight, values) < limit
    assert weight.shape.short_scales


@pytest.mark.parametrize("name", MADE_AT_LOAD)
def test_a_row_does_not_depend_on_its_chunk(tmp_path, monkeypatch, name):
    stored = store(tmp_path, noise(200, 352).bfloat16())
    whole = quantize(stored, MADE_AT_LOAD[name])
    monkeypatch.setattr(module, "CHUNK_VALUES", 1)
    part = quantize(stored.rows(range(7, 190)), MADE_AT_LOAD[name])
    assert torch.equal(part.codes, whole.codes[7:190])
    assert torch.equal(part.scales, whole.scales[7:190])


@pytest.mark.parametrize("name", MADE_AT_LOAD)
def test_zero_tiny_and_huge_rows(tmp_path, name):
    values = noise(4, 64) * torch.tensor([[0], [1e-42], [1e-20], [1e30]])
    restored = quantize(store(tmp_path, values), MADE_AT_LOAD[name]).dequantize()
    assert not restored[:2].any()
    assert ((restored - values)[2:].abs().amax(1) < 0.15 * values[2:].abs().amax(1)).all()
