"""Five public failures of other servers, each at a size that fits two cores."""

import json

import grpc
import httpx
import jsonschema
import openai
import pytest

from steady_common.errors import ExitCode
from steadyserve.v1.generation_pb2 import FINISH_REASON_STOP
from tests.support.cluster import PATIENCE, Cluster, wait_until
from tests.support.tiny_model import write_tiny_model
from tests.system import faults
from tests.system.traffic import SCHEMA, Door, assert_same, mixed_requests, request


def openai_client(cluster):
    return openai.OpenAI(base_url=f"{cluster.tokenizer.url}/v1", api_key="-", max_retries=0)


def test_incident_1_deepseek_mix_garbles_under_load_and_a_bad_id_ends_every_stream(tmp_path):
    model = write_tiny_model(tmp_path / "model", "deepseek_v3", "gptq-mix")
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    worker = faults.Switches(tmp_path / "faults").worker | layout | {"max_num_batched_tokens": 128}
    requests = mixed_requests(8, tokens=(6, 10), longest=300)
    with Cluster(model).start(worker=worker) as cluster:
        door = Door(cluster.tokenizer)
        twins = door.alone(requests)

        for clients in (2, 4, 8):
            assert_same(door.together(requests[:clients]), twins[:clients])
        bad = request([1, 2], faults.NEGATIVE_ID, max_tokens=9, ignore_eos=True)
        *answers, failed = door.together([*requests, bad])

        assert failed.code() == grpc.StatusCode.INTERNAL
        assert "outside the vocabulary" in failed.details()
        assert_same(answers, twins)


def test_incident_2_awq_prints_exclamation_marks_without_end(tmp_path):
    def overflow_float16(tensors):
        tensors["model.layers.0.post_attention_layernorm.weight"] *= 1000

    model = write_tiny_model(
        tmp_path / "model", "qwen2", "awq", edit=overflow_float16, torch_dtype="float16"
    )
    worker = faults.Switches(tmp_path / "faults").worker | {"tensor_parallel_size": 2}
    with Cluster(model).start(worker=worker) as cluster:

        def ask(seed):
            return openai_client(cluster).chat.completions.create(
                model="model",
                messages=[{"role": "user", "content": "你好，请介绍一下你自己。"}],
                tools=[],
                seed=seed,
                temperature=0,
                max_tokens=16,
                logprobs=True,
                extra_body={"repetition_penalty": 1.05, "ignore_eos": True},
            )

        choice = ask(1).choices[0]
        assert "!!!" not in choice.message.content
        assert all(-6 < token.logprob <= 0 for token in choice.logprobs.content)

        with pytest.raises(openai.InternalServerError, match="NaN"):
            ask(faults.NAN)
        assert ask(1).choices[0] == choice


def test_incident_3_fp8_repeats_one_character_at_137_running_requests(tmp_path):
    outlier_id = 260

    def add_outlier(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][outlier_id, 0] = 1000
        tensors["model.layers.0.input_layernorm.weight"][0] = 1000

    model = write_tiny_model(tmp_path / "model", edit=add_outlier)
    kinds = mixed_requests(16, tokens=(24, 40), constrained=True)
    kinds += [
        request([outlier_id] * 9, max_tokens=40, ignore_eos=True),
        request([index % 251 for index in range(1600)], max_tokens=24, ignore_eos=True),
    ]
    switches = faults.Switches(tmp_path / "faults")
    worker = switches.worker | {"quantization": "fp8", "tensor_parallel_size": 2}
    with Cluster(model).start(worker=worker) as cluster:
        door = Door(cluster.tokenizer)
        twins = door.alone(kinds)
        switches.arm(faults.SLOW)

        answers = door.together((kinds * 8)[:137])

        assert_same(answers, (twins * 8)[:137])
        for kind, answer in zip(kinds, answers, strict=False):
            if (
                kind.HasField("constraint")
                and answer.choices[0].finish_reason == FINISH_REASON_STOP
            ):
                jsonschema.validate(json.loads(answer.choices[0].text), SCHEMA)


def test_incident_4_a_high_temperature_never_returns_while_health_stays_200(tiny):
    with Cluster(tiny).start(
        tokenizer={"default_max_tokens": 50},
        scheduler={"stall_seconds": 2, "no_worker_seconds": 1},
    ) as cluster:

        def ask(temperature):
            return openai_client(cluster).completions.create(
                model="model",
                prompt="Hello",
                temperature=temperature,
                timeout=PATIENCE / 2,
                extra_body={"ignore_eos": True},
            )

        def health():
            return httpx.get(f"{cluster.tokenizer.url}/health").status_code

        with pytest.raises(openai.BadRequestError) as refusal:
            ask(2.1)
        assert refusal.value.param == "temperature"
        answer = ask(2.0)
        assert answer.choices[0].finish_reason == "length"
        assert answer.usage.completion_tokens <= 50

        cluster.worker.freeze()
        with pytest.raises(openai.InternalServerError) as failure:
            ask(2.0)
        assert failure.value.status_code == 503
        assert health() == 503
        Door(cluster.tokenizer).wait_for_count("stalls")
        cluster.worker.thaw()
        wait_until(lambda: health() == 200, "health to return")


def test_incident_5_a_miscompiled_kernel_gives_random_text_with_finite_logits(tiny, tmp_path):
    with Cluster(tiny).start(workers=0) as cluster:
        worker = cluster.add_worker(**faults.Switches(tmp_path, faults.WRONG_KERNEL).worker)

        wait_until(lambda: worker.process.poll() is not None or worker.probe())

        assert worker.process.poll() in (ExitCode.CANNOT_START, ExitCode.QUARANTINED)
        assert "gated_linear" in worker.log
        assert not Door(cluster.tokenizer).workers()
        assert not cluster.tokenizer.probe()
