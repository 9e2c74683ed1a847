"""Why the cluster does not serve a valid request. Each error has its HTTP status."""

from tandem.core.errors import RequestError, TandemError


class ServingError(Exception):
    status: int
    headers: dict[str, str]
    code: str | None = None


class Unavailable(ServingError):
    status, headers = 503, {"Retry-After": "5"}


class Asleep(Unavailable):
    code = "asleep"


class ShuttingDown(Unavailable):
    code = "shutting_down"


class Overloaded(ServingError):
    status, headers = 429, {"Retry-After": "1"}


class CrashesActors(ServingError):
    status, headers = 500, {"x-should-retry": "false"}  # OpenAI's clients obey it


class NonFiniteLogits(ServingError):
    status, headers, code = 500, {"x-should-retry": "false"}, "non_finite_logits"


class GrammarFailed(ServingError):
    status, headers = 400, {}


class Conflict(ServingError):
    status, headers = 409, {}


class LoadFailed(ServingError):
    status, headers = 500, {}


class TimedOut(ServingError):
    status, headers = 504, {}


class UnknownModelError(RequestError):
    pass


class BadCheckpoint(TandemError):
    """The fault is in the model's files, and not in the machine."""
