"""The server's limits, and the error with which it refuses a request."""

from sprout_hf.errors import SproutError

MAX_BODY_BYTES = 32 << 20
MAX_DATUMS = 4096  # in a request; the SDK splits a batch at 1,024
MAX_SAMPLES = 1024
MAX_STOPS = 256
MAX_RANK = 512
MAX_SESSIONS = 256
MAX_TRAINING_CLIENTS = 16  # at once, over all sessions
MAX_SAMPLERS = 8  # in memory, for each session
MAX_PENDING = 4096  # results of a session that have not been fetched


class RequestError(SproutError):
    """An error with an HTTP status. The SDK retries after 408, 409, 429 and any 5xx, and raises after the others."""

    def __init__(self, cause: str, status: int = 400) -> None:
        super().__init__(cause)
        self.status = status


def require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise RequestError(f"{count:,} {what} are over this server's limit of {limit:,}")
