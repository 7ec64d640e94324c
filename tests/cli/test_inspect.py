import json
import subprocess
import sys

import pytest

from steady_cli.main import main
from steady_common.errors import ExitCode
from tests.support.tiny_formats import FORMATS
from tests.support.tiny_model import tiny_config

PARAMETERS = {
    "DeepSeek-R1": 671_026_419_200,
    "DeepSeek-V2-Lite": 15_706_484_224,
    "Llama-2-7b-chat-hf": 6_738_415_616,
    "Llama-3.1-70B-Instruct": 70_553_706_496,
    "Llama-3.1-70B-Instruct-FP8-ModelOpt": 70_553_706_496,
    "Mistral-Nemo-Instruct-2407": 12_247_782_400,
    "Mixtral-8x7B-v0.1": 46_702_792_704,
    "MythoMax-L2-13B-GPTQ": 13_015_864_320,
    "Qwen2.5-7B-Instruct-AWQ": 7_615_616_512,
    "Qwen3-30B-A3B-FP8": 30_532_122_624,
    "Qwen3-32B": 32_762_123_264,
    "Qwen3-4B-W4A16-asym": 4_022_468_096,
    "Yi-34B": 34_388_917_248,
}
REFUSED = {
    "granite-3.3-8b-instruct-FP8": '"granite"',
    "EXAONE-4.0-W8A8": '"exaone4"',
    "Devstral-2-123B-Instruct": '"ministral3"',
    "Genz-70b-GPTQ": "3-bit",
}


@pytest.fixture
def inspect(capsys):
    def run(folder, *flags):
        code = main(["inspect", str(folder), "--json", *flags])
        report = json.loads(capsys.readouterr().out)
        assert code == (ExitCode.OK if report["supported"] else ExitCode.CANNOT_START)
        return report

    return run


def config_only(folder, family="llama", format=None, **settings):
    quantized = {"quantization_config": FORMATS[format].config} if format else {}
    (folder / "config.json").write_text(json.dumps(tiny_config(family, **settings) | quantized))
    return folder


@pytest.mark.parametrize("name", PARAMETERS)
def test_public_configs_have_the_right_parameter_count(shared, inspect, name):
    assert inspect(shared / "public" / name)["parameters"] == PARAMETERS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", PARAMETERS)
def test_those_counts_are_transformers(shared, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(shared / "public" / name, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    routing_biases = sum(b.numel() for n, b in model.named_buffers() if "e_score" in n)
    assert model.num_parameters() + routing_biases == PARAMETERS[name]


@pytest.mark.parametrize("name", REFUSED)
def test_public_configs_that_are_refused_by_name(shared, inspect, name):
    assert REFUSED[name] in inspect(shared / "public" / name)["reason"]


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("granite-3.3-8b-instruct-FP8", "fp8, per channel, fp8 activations"),
        ("EXAONE-4.0-W8A8", "int8, per channel, int8 activations"),
        ("Devstral-2-123B-Instruct", "fp8, per tensor, fp8 activations"),
    ],
)
def test_their_quantization_is_understood_on_a_served_family(
    shared, inspect, tmp_path, name, format
):
    theirs = json.loads((shared / "public" / name / "config.json").read_text())
    report = inspect(config_only(tmp_path, quantization_config=theirs["quantization_config"]))
    assert report["modules"]["model.layers.{0-1}.mlp.up_proj"] == format


def test_each_modules_format_in_a_mix(inspect, tmp_path):
    modules = inspect(config_only(tmp_path, "deepseek_v3", "gptq-mix"))["modules"]
    assert modules["model.layers.{0-1}.self_attn.kv_a_proj_with_mqa"] == "bfloat16"
    assert modules["model.layers.1.mlp.experts.{0-2}.down_proj"] == "int8, groups of 64"
    assert modules["model.layers.1.mlp.experts.{0,2-7}.up_proj"] == "int4, groups of 32"


def test_memory_follows_the_context_the_layout_and_the_quantization(inspect, tmp_path):
    whole = inspect(config_only(tmp_path), "--max-model-len", "100")["memory"]
    assert whole["kv_bytes"] == 100 * 2 * 2 * (32 + 32) * 2  # layers, heads, values, bytes
    quarter = inspect(tmp_path, "--max-model-len", "100", "--tp", "2", "--pp", "2")["memory"]
    assert quarter["kv_bytes"] == whole["kv_bytes"] // 4
    assert quarter["weight_bytes"] == pytest.approx(whole["weight_bytes"] / 4, rel=0.02)
    assert inspect(tmp_path, "-q", "int4")["memory"]["weight_bytes"] < whole["weight_bytes"] / 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tp", "3"], "these sizes do: 1, 2, 4"),
        (["--pp", "3"], "sizes from 1 to 2 work"),
        (["--max-model-len", "9999"], "context of 2048"),
    ],
)
def test_sizes_that_cannot_work(inspect, tmp_path, flags, words):
    assert words in inspect(config_only(tmp_path), *flags)["reason"]


def test_the_text_report_needs_no_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; import steady_cli.__main__"
    command = [sys.executable, "-c", script, "inspect", config_only(tmp_path, format="awq")]
    text = subprocess.check_output(command, text=True)
    assert "is supported" in text and "int4, groups of 64, zero points" in text
