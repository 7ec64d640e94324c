"""The error that the clients raise."""

from typing import Any

import grpc


class ServerError(Exception):
    """A call that failed.

    `reason` is a word to match on, such as "CONTEXT_LENGTH_EXCEEDED"; `field` names what was
    wrong; `retry_after` is in seconds. Each is None where the server gave none.
    """

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.reason: str | None = None
        self.field: str | None = None
        self.retry_after: float | None = None

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def from_rpc_error(failed: Any) -> ServerError:
    # Imported late: a worker imports this package for its stubs, and may lack google.rpc.
    from google.rpc import error_details_pb2 as details
    from google.rpc.status_pb2 import Status

    error = ServerError(failed.code(), failed.details() or "")
    trailers = {key: value for key, value in failed.trailing_metadata() or ()}  # noqa: C416
    for detail in Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
        if detail.Unpack(info := details.ErrorInfo()):
            error.reason = info.reason
        elif detail.Unpack(bad := details.BadRequest()) and bad.field_violations:
            error.field = bad.field_violations[0].field
        elif detail.Unpack(retry := details.RetryInfo()):
            error.retry_after = retry.retry_delay.ToMilliseconds() / 1000
    return error
