import math

import pytest

from steady_common.errors import RequestError
from steady_tokenizer.output.transcript import Transcript
from steadyserve import join
from steadyserve.internal.v1 import sequence_pb2 as pb
from steadyserve.internal.v1.record_pb2 import RecordHeader
from steadyserve.v1 import generation_pb2 as public
from steadyserve.v1.inference_pb2 import ResumeStreamRequest
from tests.support.vocabularies import BYTE_LEVEL, END


def make(reader_has=None, text=None, choices=1, prompt=(5, 6, 7), **parameters):
    header = RecordHeader(
        prompt_ids=prompt,
        choices=choices,
        parameters={"max_tokens": 10_000, "stop_ids": [END]} | parameters,
        text=text,
    )
    return Transcript(
        header, BYTE_LEVEL, [None] * header.choices, ResumeStreamRequest(**reader_has or {})
    )


def take_all(transcript):
    pieces = []
    while transcript.has_news:
        pieces.append(transcript.take())
    return pieces


def scored(ids, **fields):
    logprobs = {"chosen": [-i / 8 for i in ids], "top_ids": ids, "top_logprobs": [-1] * len(ids)}
    return pb.Progress(token_ids=ids, logprobs=logprobs, **fields)


def test_tokens_past_a_stop_string_count_nowhere():
    kept = BYTE_LEVEL.encode("the cat sat")
    transcript = make(text={"stop": ["t sa"]}, logprobs=1)
    transcript.add(0, scored(kept + BYTE_LEVEL.encode(" on the mat")))
    transcript.add(0, scored([9]))
    answer = join(take_all(transcript))
    [choice] = answer.choices
    assert (choice.text, choice.stop_string, choice.token_ids) == ("the ca", "t sa", kept)
    assert len(choice.logprobs) == answer.usage.completion_tokens == len(kept)


@pytest.mark.parametrize(("include", "text"), [(False, "the"), (True, "the cat")])
def test_a_stop_id_is_named_and_has_text_only_on_request(include, text):
    ids = BYTE_LEVEL.encode("the cat")
    transcript = make(text={"stop_token_ids": ids[-1:], "include_stop": include}, stop_ids=ids[-1:])
    transcript.add(0, pb.Progress(token_ids=ids, finish=pb.FINISH_STOP_ID))
    [choice] = join(take_all(transcript)).choices
    assert (choice.text, choice.stop_token_id) == (text, ids[-1])
    assert choice.finish_reason == public.FINISH_REASON_STOP


def test_a_stream_cut_at_any_token_and_resumed_joins_to_the_same_answer():
    ids = BYTE_LEVEL.encode("the 🦀 ate STO, 語 ST")
    options = {"text": {"stop": ["STOP"]}, "logprobs": 1}
    whole = make(**options)
    whole.add(0, scored(ids, finish=pb.FINISH_LENGTH))
    expected = join(take_all(whole))
    for cut in range(len(ids) + 1):
        before, after = make(**options), make({"offsets": [cut]}, **options)
        before.add(0, scored(ids[:cut]))
        after.add(0, scored(ids, finish=pb.FINISH_LENGTH))
        assert join(take_all(before) + take_all(after)) == expected


def test_prompt_logprobs_precede_every_choice_and_the_first_is_unset():
    transcript = make(choices=2, prompt_logprobs=0)
    transcript.add(1, pb.Progress(token_ids=[9]))
    transcript.add(0, pb.Progress(prompt_logprobs={"chosen": [-1]}))
    early = take_all(transcript)
    transcript.add(0, pb.Progress(prompt_logprobs={"chosen": [-2]}))
    answer = join(early + take_all(transcript))
    assert not any(piece.choices for piece in early)
    assert [(e.token_id, e.logprob) for e in answer.prompt_logprobs] == [(5, 0), (6, -1), (7, -2)]
    assert not answer.prompt_logprobs[0].HasField("logprob")
    assert answer.choices[0].token_ids == [9]


def test_no_piece_outgrows_a_default_grpc_client():
    count = 10_000
    transcript = make(prompt=[5] * (count + 1), prompt_logprobs=20)
    tops = {"top_ids": [299] * 20 * count, "top_logprobs": [-1] * 20 * count}
    transcript.add(0, pb.Progress(prompt_logprobs={"chosen": [-1] * count, **tops}))
    assert max(piece.ByteSize() for piece in take_all(transcript)) < 1 << 20


@pytest.mark.parametrize(
    "progress",
    [
        scored([BYTE_LEVEL.size]),
        scored([2**32 - 1]),
        scored([5, 5, 5]),
        pb.Progress(token_ids=[5]),
        pb.Progress(token_ids=[5], logprobs={"chosen": [math.nan]}),
        pb.Progress(token_ids=[5], logprobs={"chosen": [0], "top_ids": [999], "top_logprobs": [0]}),
        pb.Progress(prompt_logprobs={"chosen": [0]}),
    ],
)
def test_output_that_makes_no_sense_is_refused_before_any_of_it_is_sent(progress):
    transcript = make(logprobs=1, max_tokens=2)
    with pytest.raises(RequestError, match="the worker returned"):
        transcript.add(0, progress)
    assert not join(take_all(transcript)).choices
