"""What happens to a request on an actor, for its trace and for the histograms of its phases."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RequestEvent:
    request_id: str
