"""Why the cluster does not serve a request that is well formed."""


class Refusal(Exception):
    status: int
    headers: dict[str, str]
    code: str | None = None


class Unavailable(Refusal):
    status, headers = 503, {"Retry-After": "5"}


class Asleep(Unavailable):
    code = "asleep"


class Overloaded(Refusal):
    status, headers = 429, {"Retry-After": "1"}


class CrashesActors(Refusal):
    status, headers = 500, {"x-should-retry": "false"}  # OpenAI's clients obey it


class GrammarFailed(Refusal):
    status, headers = 400, {}


class Conflict(Refusal):
    status, headers = 409, {}


class LoadFailed(Refusal):
    status, headers = 500, {}


class TimedOut(Refusal):
    status, headers = 504, {}
