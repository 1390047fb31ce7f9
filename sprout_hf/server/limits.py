"""The server's limits, and how it refuses a request."""

from sprout_hf.errors import SproutError

BODY_BYTES = 32 << 20
DATUMS = 4096  # in a request; the SDK splits a batch at 1,024
SAMPLES = 1024
STOPS = 256
RANK = 512
SESSIONS = 256
TRAINING_CLIENTS = 16  # at once, over all sessions
SAMPLERS = 8  # in memory, for each session
PENDING = 4096  # results of a session that have not been fetched


class Refusal(SproutError):
    """The SDK sends a request again after 408, 409, 429 and any 5xx, and raises at once after the others."""

    def __init__(self, cause: str, status: int = 400) -> None:
        super().__init__(cause)
        self.status = status


def require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Refusal(f"{count:,} {what} are over this server's limit of {limit:,}")
