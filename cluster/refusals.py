"""Why the cluster does not serve a request that is well formed."""


class Refusal(Exception):
    status: int
    headers: dict[str, str]


class Unavailable(Refusal):
    status, headers = 503, {"Retry-After": "5"}


class Overloaded(Refusal):
    status, headers = 429, {"Retry-After": "1"}


class CrashesActors(Refusal):
    status, headers = 500, {"x-should-retry": "false"}  # OpenAI's clients obey it


class GrammarFailed(Refusal):
    status, headers = 400, {}
