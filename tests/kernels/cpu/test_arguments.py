"""A bad argument is an exception that names it, and the next call works."""

from dataclasses import replace

import pytest
import torch

from steady_kernels.backends import BackendError
from steady_kernels.cpu import CpuKernels, supported_isas
from steady_kernels.shapes import Routing
from tests.kernels.cpu import cases
from tests.kernels.cpu.cases import HEADS, WEIGHTS, floats, ints, live

REFUSED = (ValueError, IndexError, TypeError)
WEIGHT = cases.weight(WEIGHTS["int4 act-order"])


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": floats(4, 95)}, r"x must be float32 \[any, 96\], not float32 \[4, 95\]"),
        ({"x": floats(4, 96).bfloat16()}, "x must be float32"),
        ({"x": floats(96, 4).T}, "last stride"),
        ({"x": torch.empty(4, 96, device="meta")}, "not on the CPU"),
        ({"x": [1.0]}, "must be a tensor"),
        ({"out": torch.empty(4, 33).int()}, "out must be float32"),
        ({"out": torch.empty(3, 33)}, "live rows is 4, outside 0 to 3"),
        ({"rows": live(-1, 4)}, "live rows is -1"),
        ({"rows": live(4, 3)}, "live rows is 4"),
        ({"weight": WEIGHT}, "packed for another kernel"),
    ],
)
def test_linear(kernels, change, message):
    sound = {"x": floats(4, 96), "weight": kernels.pack([WEIGHT]), "rows": live(4)}
    sound["out"] = torch.full((4, 33), torch.nan)
    with pytest.raises(REFUSED, match=message):
        kernels.linear(**sound | change)
    kernels.linear(**sound)
    assert sound["out"].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": WEIGHT.scales[:, :-1]}, "scales must be"),
        ({"scales": WEIGHT.scales.double()}, "scales must be"),
        ({"zeros": WEIGHT.zeros[1:]}, "zeros must be"),
        ({"bias": floats(3)}, "bias must be"),
        ({"codes": WEIGHT.codes.int()}, "do not match"),
        ({"group": 0}, "group must be positive"),
        ({"permutation": WEIGHT.permutation + 1}, "entry of the permutation is 96"),
        ({"permutation": WEIGHT.permutation // 2}, "repeats an input"),
    ],
)
def test_pack(kernels, change, message):
    with pytest.raises(REFUSED, match=message):
        kernels.pack([replace(WEIGHT, **change)])


def test_weights_that_do_not_belong_together(kernels):
    other = cases.weight(WEIGHTS["int4"])
    with pytest.raises(ValueError, match="same inputs"):
        kernels.pack([WEIGHT, other])
    with pytest.raises(ValueError, match="no weights"):
        kernels.pack([])
    with pytest.raises(ValueError, match="pack_gated"):
        kernels.linear(floats(1, 128), kernels.pack_gated(other, other), floats(1, 64), live(1))
    with pytest.raises(TypeError, match="packed for another kernel"):
        kernels.run_experts(
            floats(1, 128), kernels.pack([other]), ints([[0]]), floats(1, 1, 64), live(1)
        )


@pytest.mark.parametrize("kernel", ["rope_and_cache", "attention"])
@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("positions", -1, "position"),
        ("positions", 2**31 - 1, "position"),
        ("token_slots", 1, "a slot is 1"),
        ("token_slots", -1, "a slot is -1"),
        ("block_tables", 2, "a block is 2"),
        ("block_tables", -1, "a block is -1"),
    ],
)
def test_indices_into_the_cache(kernels, kernel, field, value, message):
    own = cases.Sequences(kernels, HEADS["window"], 20)
    batch, (q,), (k,), (v,) = own.batch([(0, 0, 20)]), own.q, own.k, own.v
    getattr(batch, field).view(-1)[0] = value
    arguments = {
        "rope_and_cache": (q, k, v, own.angles, own.cache, own.shape, batch),
        "attention": (q, own.cache, own.shape, batch, own.out[0]),
    }
    with pytest.raises(REFUSED, match=message):
        getattr(kernels, kernel)(*arguments[kernel])


def test_attention_refuses_bad_starts_and_a_foreign_cache(kernels):
    own = cases.Sequences(kernels, HEADS["window"], 20)
    batch = own.batch([(0, 0, 20)])
    with pytest.raises(ValueError, match="cache of this attention shape"):
        foreign = kernels.allocate_kv(HEADS["latent"], 2)
        kernels.attention(own.q[0], foreign, own.shape, batch, own.out[0])
    batch.sequence_starts[1] = 21
    with pytest.raises(ValueError, match="sequence_starts"):
        kernels.attention(own.q[0], own.cache, own.shape, batch, own.out[0])


@pytest.mark.parametrize(
    "change",
    [{"kv_heads": 0}, {"kv_heads": 4}, {"key_dim": 0}, {"rope_dim": 66}, {"rope_dim": 3}],
)
def test_attention_shapes(kernels, change):
    with pytest.raises(ValueError, match=r"head|rope_dim"):
        kernels.allocate_kv(replace(HEADS["grouped"], **change), 1)


@pytest.mark.parametrize("routing", [Routing(4, 5), Routing(4, 0), Routing(4, 2, groups=3)])
def test_routings(kernels, routing):
    with pytest.raises(ValueError, match="experts"):
        kernels.route(floats(1, 4), None, routing, ints([[0, 0]]), floats(1, 2), live(1))


def test_copy(kernels):
    with pytest.raises(IndexError, match="an index is 2"):
        kernels.copy(floats(2, 4), floats(1, 4), live(1), ints([2]))
    with pytest.raises(ValueError, match="one dtype"):
        kernels.copy(floats(2, 4), floats(2, 4).half(), live(1))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("slots", 4),
        ("forced_ids", 100),
        ("mask_rows", 1),
        ("positions", 17),
        ("bias_count", 2),
        ("stop_count", -1),
    ],
)
def test_indices_of_the_sampler(kernels, field, value):
    tables, draws, out = cases.sampling(4, 100)
    getattr(draws if hasattr(draws, field) else tables, field)[3] = value
    with pytest.raises(IndexError, match=f"is {value}, outside"):
        kernels.sample(floats(4, 100), tables, draws, out)


def test_an_instruction_set_is_forced_or_refused(monkeypatch):
    monkeypatch.setenv("STEADY_CPU_ISA", supported_isas()[-1])
    assert CpuKernels(1).isa == supported_isas()[-1]
    monkeypatch.setenv("STEADY_CPU_ISA", "mmx")
    with pytest.raises(BackendError, match=f"'mmx'.*{supported_isas()[0]}"):
        CpuKernels(1)


def test_thread_counts():
    with pytest.raises(ValueError, match="threads must be"):
        CpuKernels(0)
