"""A connected worker."""

from collections import Counter, deque
from collections.abc import Callable, Iterator

from steady_scheduler.core.backlog import Backlog
from steady_scheduler.core.batcher import Batcher
from steady_scheduler.core.pace import Pace
from steady_scheduler.core.seats import Seats
from steady_scheduler.core.sequence import Sequence
from steady_scheduler.settings import SchedulerSettings
from steadyserve.internal.v1.worker_pb2 import Hello, WorkResponse
from steadyserve.v1.status_pb2 import WORKER_STATE_JOINING, WorkerStatus


class Worker:
    """It joins, serves, perhaps drains, and is gone. On redialling it is a new one."""

    def __init__(
        self,
        hello: Hello,
        wake: Callable[[], None],
        *,
        settings: SchedulerSettings,
        attempt_ids: Iterator[int],
        backlog: Backlog,
        counters: Counter[str],
    ) -> None:
        self.hello = hello
        self.id = hello.worker_id
        self.numerics = hello.numerics
        self.revision = hello.revision
        self.vocab_size = hello.identity.vocab_size
        self.max_context = min(hello.max_context, hello.kv_blocks * hello.block_size)
        self.state = WORKER_STATE_JOINING
        self.gone = False
        self.wake = wake  # there may be something to send it
        self.notices: deque[WorkResponse] = deque()
        self.pace = Pace(hello, settings)
        self.seats = Seats(hello, attempt_ids, backlog, counters)
        self.batcher = Batcher(hello, self.seats, self.pace, counters)
        self.tokens_since_canary = 0
        self.canary: Sequence | None = None

    def __str__(self) -> str:
        return f"worker {self.id} ({self.hello.description})"

    def take(self, sequence: Sequence, *, first: bool = False, reusable: int = 0) -> None:
        sequence.worker = self
        self.seats.enqueue(sequence, first=first, reusable=reusable)
        self.wake()

    def give_up(self, sequence: Sequence) -> None:
        sequence.worker = None
        self.seats.remove(sequence)
        self.wake()

    def notify(self, notice: WorkResponse) -> None:
        self.notices.append(notice)
        self.wake()

    def status(self) -> WorkerStatus:
        hello = self.hello
        return WorkerStatus(
            id=self.id,
            description=hello.description,
            numerics=self.numerics,
            revision=self.revision,
            quantization=hello.quantization,
            state=self.state,
            max_context=self.max_context,
            kv_blocks=hello.kv_blocks,
            kv_blocks_used=self.seats.pool.used,
            block_size=hello.block_size,
            running=len(self.seats.attempts),
            pid=hello.pid,
        )
