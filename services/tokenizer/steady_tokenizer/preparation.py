"""From a request as sent to the header of its record: checked, encoded, defaults filled in."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from steady_common.errors import RequestError, Status
from steady_common.identity import read_identity
from steady_common.model_files import ModelFiles
from steady_tokenizer import limits, sampling
from steady_tokenizer.chat.format import ChatFormat
from steady_tokenizer.output.choice import Parser
from steady_tokenizer.output.transcript import Transcript
from steady_tokenizer.served_model import ServedModel
from steady_tokenizer.settings import TokenizerSettings
from steady_tokenizer.store.records import RECORD_VERSION, Record
from steady_tokenizer.vocabulary import Vocabulary
from steadyserve.internal.v1.record_pb2 import RecordHeader
from steadyserve.v1.inference_pb2 import GenerateRequest, ResumeStreamRequest, TokenizeRequest

T = TypeVar("T")

_INLINE_BYTES = 1024  # quicker to encode than to hand to a thread
_HEAVY_BYTES = 64 << 10
_SEED_BITS = 53  # what a JSON number holds exactly


class Preparer:
    def __init__(self, files: ModelFiles, settings: TokenizerSettings) -> None:
        self._settings = settings
        self.identity = read_identity(files, settings.names[0])
        self.vocabulary = Vocabulary.load(files)
        self.model = ServedModel.load(files, self.vocabulary, settings)
        self.chats = ChatFormat.load(files, self.vocabulary, settings)
        # Apart, so that small requests never queue behind large ones.
        self._light = ThreadPoolExecutor(2, "light")
        self._heavy = ThreadPoolExecutor(2, "heavy")

    async def off_loop(self, size: int, work: Callable[[], T]) -> T:
        threads = self._heavy if size > _HEAVY_BYTES else self._light
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def close(self) -> None:
        for threads in (self._light, self._heavy):
            threads.shutdown(wait=False, cancel_futures=True)

    def check(self, request: GenerateRequest) -> None:
        """What can be refused at once, before any work or wait."""
        self.model.name_for(request.model)
        if request.WhichOneof("prompt") is None:
            raise _no_prompt()
        if len(request.idempotency_key.encode()) > limits.MAX_IDEMPOTENCY_KEY_BYTES:
            raise RequestError(
                f"an idempotency key may hold {limits.MAX_IDEMPOTENCY_KEY_BYTES} bytes",
                param="idempotency_key",
            )
        sampling.check(request.sampling, self.vocabulary, self.model.end_ids)

    async def header(self, request: GenerateRequest, owner: str, context: int) -> RecordHeader:
        """Takes a checked request."""
        size = request.ByteSize()
        if request.HasField("constraint") or request.chat.tools:
            size += _HEAVY_BYTES  # a small schema can take long to compile
        if size <= _INLINE_BYTES and not request.HasField("chat"):
            return self._header(request, owner, context)
        return await self.off_loop(size, lambda: self._header(request, owner, context))

    def encode(self, request: GenerateRequest | TokenizeRequest, add_start: bool) -> list[int]:
        if request.HasField("chat"):
            return self.chats.encode(request.chat)
        if request.HasField("text"):
            return self.vocabulary.encode(request.text, add_start)
        if isinstance(request, TokenizeRequest):
            raise _no_prompt()
        ids = request.token_ids.ids[:]
        self.vocabulary.check_ids(ids, "prompt")
        return ids

    def transcript(self, record: Record, reader_has: ResumeStreamRequest) -> Transcript:
        header = record.header

        def parser_for(choice: int) -> Parser | None:
            if not header.text.HasField("chat"):
                return None
            return self.chats.parser(
                header.text.chat, header.prompt_ids, f"{header.info.seed}:{choice}"
            )

        transcript = Transcript(header, self.vocabulary, parser_for, reader_has)
        for batch in record.batches:
            transcript.add_batch(batch)
        return transcript

    def _header(self, request: GenerateRequest, owner: str, context: int) -> RecordHeader:
        filled = sampling.with_defaults(request.sampling, self.model.defaults)
        prompt_ids = self._prompt_ids(request, filled.add_special_tokens, context)
        if len(prompt_ids) + min(filled.max_tokens, 1) > context:
            raise _too_long(request, context, f"{len(prompt_ids)}")

        header = RecordHeader(
            version=RECORD_VERSION,
            tokenizer_digest=self.identity.tokenizer_digest,
            prompt_ids=prompt_ids,
            choices=filled.n,
        )
        header.info.id = secrets.token_hex(16)
        seed = secrets.randbits(_SEED_BITS)
        if request.idempotency_key:
            header.info.id = keyed_id(owner, request.idempotency_key)
            header.request_hash = request_hash(request)
            # From the key, so that a repeat gives the same tokens even if the record is lost.
            seed = int(header.info.id, 16) % (1 << _SEED_BITS)
        if not filled.HasField("seed"):
            filled.seed = seed
        header.info.seed = filled.seed
        header.info.model = self.model.name_for(request.model)
        header.info.created = int(time.time())

        header.parameters.CopyFrom(
            sampling.to_parameters(
                filled,
                vocab_size=self.vocabulary.size,
                end_ids=self.model.end_ids,
                room=context - len(prompt_ids),
                loop_tokens=self._settings.loop_tokens,
            )
        )
        chat = request.chat if request.HasField("chat") else None
        header.parameters.grammar = self.chats.grammar(request.constraint, chat, prompt_ids)

        header.text.stop.extend(stop for stop in filled.stop if stop)
        header.text.stop_token_ids.extend(filled.stop_token_ids)
        header.text.include_stop = filled.include_stop_str_in_output
        header.text.skip_special_tokens = filled.skip_special_tokens
        if chat is not None:
            header.text.chat.CopyFrom(chat)
            header.text.chat.ClearField("messages")
        return header

    def _prompt_ids(self, request: GenerateRequest, add_start: bool, context: int) -> list[int]:
        # A text that cannot fit even as the longest tokens is not worth encoding.
        letters = len(request.text) + max(
            (len(m.content) for m in request.chat.messages), default=0
        )
        if letters > context * self.vocabulary.longest_token_bytes:
            raise _too_long(request, context, f"more than {context}")
        if not (prompt_ids := self.encode(request, add_start)):
            raise RequestError("the prompt has no tokens", param=_prompt_param(request))
        return prompt_ids


def keyed_id(owner: str, idempotency_key: str) -> str:
    """The key names the record, so two replicas that race for it meet at one place."""
    return hashlib.sha256(f"{owner}:{idempotency_key}".encode()).hexdigest()[:32]


def request_hash(request: GenerateRequest) -> bytes:
    return hashlib.sha256(request.SerializeToString(deterministic=True)).digest()


def check_size(size: int) -> int:
    if size > limits.MAX_REQUEST_BYTES:
        raise RequestError(
            f"a request may hold {limits.MAX_REQUEST_BYTES} bytes, not {size}", Status.TOO_LARGE
        )
    return size


def _prompt_param(request: GenerateRequest) -> str:
    return "messages" if request.HasField("chat") else "prompt"


def _no_prompt() -> RequestError:
    return RequestError("the request has no prompt", param="prompt")


def _too_long(request: GenerateRequest, context: int, tokens: str) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {context} tokens, but the prompt has {tokens} "
        "tokens, which leaves no room for an answer",
        param=_prompt_param(request),
        code="context_length_exceeded",
    )
