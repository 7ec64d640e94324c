"""The Triton back end behind all three services."""

import torch
from safetensors.torch import load_file

from steady_kernels.reference import ReferenceKernels
from steadyserve import Client
from tests.conftest import SHARED
from tests.support.checkpoint_runs import our_logits, random_ids
from tests.support.cluster import Cluster
from tests.support.tiny_model import TOKENIZER_SIZE, write_tiny_model

PROMPT, NEW = 6, 3


def test_a_checkpoint_is_served(tmp_path):
    """An outside one where there is any, and otherwise our own."""
    folder, vocab = SHARED / "checkpoints" / "gptq-int4", 283
    if folder.is_dir():
        outside = load_file(folder / "expected.safetensors")
        ids, logits = outside["input_ids"][:PROMPT].tolist(), outside["logits"][:PROMPT].float()
    else:
        folder, vocab = write_tiny_model(tmp_path, format="gptq"), TOKENIZER_SIZE
        ids = random_ids(PROMPT)
        logits = our_logits(folder, ReferenceKernels(), ids)
    expected = logits[:, :vocab].log_softmax(-1)
    worker = {"device": "cuda", "max_num_seqs": 2, "max_num_batched_tokens": 8, "kv_blocks": 8}
    patient = {"stall_seconds": 300}

    with (
        Cluster(folder).start(worker=worker, scheduler=patient) as cluster,
        Client(cluster.tokenizer.address) as client,
    ):
        options = {"temperature": 0, "max_tokens": NEW, "ignore_eos": True, "logprobs": 1}
        answer = client.generate(ids, prompt_logprobs=0, **options)
        (choice,) = answer.choices
        resumed = client.generate([*ids, *choice.token_ids[:2]], **options | {"max_tokens": 1})

    scored = torch.tensor([token.logprob for token in answer.prompt_logprobs[1:]])
    wanted = expected[range(PROMPT - 1), ids[1:]]
    assert (scored - wanted).square().mean().sqrt() < 0.03 * logits.std()
    assert choice.token_ids[0] == expected[-1].argmax()
    assert resumed.choices[0].logprobs[0] == choice.logprobs[2]
