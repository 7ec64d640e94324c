import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steady_tokenizer.output.detokenizer import Detokenizer
from steady_tokenizer.output.stop_strings import StopStrings
from steadyserve.internal.v1.record_pb2 import TextOptions
from tests.support.vocabularies import BYTE_LEVEL, END_OF_TURN, SENTENCEPIECE

both_kinds = pytest.mark.parametrize("vocabulary", [BYTE_LEVEL, SENTENCEPIECE], ids=["bpe", "spm"])
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


class Sink(list):
    text = list.append

    def control(self, spelling):
        self.append((spelling,))


def detokenize(vocabulary, ids, min_tokens=0, **options):
    sink = Sink()
    detokenizer = Detokenizer(vocabulary, TextOptions(**options), sink, min_tokens)
    for token_id in ids:
        detokenizer.add(token_id)
        if detokenizer.stop_string:
            break
    detokenizer.finish()
    return sink, detokenizer.stop_string


def letters(text):
    return [BYTE_LEVEL.token_bytes.index(letter.encode()) for letter in text]


@both_kinds
def test_a_character_that_spans_tokens_arrives_whole(vocabulary):
    ids = [vocabulary.token_bytes.index(bytes([byte])) for byte in "🦀語".encode()]
    assert detokenize(vocabulary, ids)[0] == ["🦀", "語"]


@both_kinds
def test_a_first_space_is_kept(vocabulary):
    assert detokenize(vocabulary, [vocabulary.token_bytes.index(b" the")])[0] == [" the"]


@both_kinds
@seeded
@given(text=st.text())
def test_text_comes_back_as_the_library_decodes_it(vocabulary, text):
    ids = vocabulary.encode(text, add_special_tokens=False)
    expected = vocabulary.tokenizer.decode(ids, skip_special_tokens=False)
    assert vocabulary.decode(ids) == expected
    streamed = "".join(detokenize(vocabulary, ids)[0])
    assert streamed.removeprefix(" " * vocabulary.strips_first_space) == expected


@seeded
@given(ids=st.lists(st.integers(0, BYTE_LEVEL.size - 1)))
def test_any_ids_give_valid_unicode_equal_to_the_librarys(ids):
    expected = BYTE_LEVEL.tokenizer.decode(ids, skip_special_tokens=False)
    assert "".join(detokenize(BYTE_LEVEL, ids)[0]) == expected


def test_no_part_of_a_stop_string_that_spans_four_tokens_is_sent():
    assert detokenize(BYTE_LEVEL, letters("abSTOPcd"), stop=["STOP"]) == (["a", "b"], "STOP")


def test_text_held_for_a_stop_string_that_never_comes_is_sent():
    sent, matched = detokenize(BYTE_LEVEL, letters("STxSTO"), stop=["STOP"])
    assert (sent, matched) == (["STx", "STO"], None)


def test_a_stop_string_before_min_tokens_is_text():
    sent, matched = detokenize(BYTE_LEVEL, letters("a.b.c.d"), min_tokens=5, stop=["."])
    assert ("".join(sent), matched) == ("a.b.c", ".")


def test_a_control_token_keeps_its_place_behind_held_text():
    ids = [*letters("aS"), END_OF_TURN, *letters("Tx")]
    sent, _ = detokenize(BYTE_LEVEL, ids, stop=["STOP"], skip_special_tokens=True)
    assert sent == ["a", "S", ("<|end|>",), "Tx"]


def test_a_stop_string_that_spells_a_control_token_stops_at_it():
    ids = [*letters("a"), END_OF_TURN, *letters("b")]
    for skip in (True, False):
        found = detokenize(BYTE_LEVEL, ids, stop=["<|end|>"], skip_special_tokens=skip)
        assert found == (["a"], "<|end|>")


@seeded
@given(
    pieces=st.lists(st.text("abc", max_size=4)),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_stop_strings_match_the_same_however_the_text_is_cut(pieces, stops, include):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include else end - max(map(len, matches))]
            break
    matcher, sent = StopStrings(stops, include), ""
    for piece in pieces:
        sent += "" if matcher.matched else matcher.feed(piece)
    assert sent + matcher.flush() == expected
