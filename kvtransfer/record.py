"""The hand-off record: all that an actor needs, besides the blocks, to go on with a request."""

from dataclasses import asdict, dataclass

import msgpack

from tandem.core.errors import TandemError
from tandem.core.fingerprint import Fingerprint
from tandem.core.request import FinishReason, Request
from tandem.core.sampling import SamplingParams

VERSION = 1


@dataclass(frozen=True)
class HandoffRecord:
    """The blocks hold all the request's tokens but the last."""

    fingerprint: Fingerprint
    request: Request  # its tokens end with those that the sender made
    logprobs: tuple[float, ...]  # of the tokens that the sender made
    finish_reason: FinishReason | None

    def pack(self) -> bytes:
        request = vars(self.request) | {"params": self.request.params.model_dump()}
        return msgpack.packb(
            vars(self)
            | {"version": VERSION, "fingerprint": asdict(self.fingerprint), "request": request}
        )

    @classmethod
    def unpack(cls, data: bytes, own: Fingerprint) -> "HandoffRecord":
        """Refuses a record that is damaged, of another version, or from other weights or blocks."""
        try:
            fields = msgpack.unpackb(data, use_list=False, strict_map_key=False)
            if (version := fields["version"]) != VERSION:
                raise TandemError(f"version is {VERSION} here but {version!r} at the sender")
            own.require_same(Fingerprint(**fields["fingerprint"]))
            params = SamplingParams(**fields["request"]["params"])
            request = Request(**fields["request"] | {"params": params})
            return cls(own, request, fields["logprobs"], fields["finish_reason"])
        except (ValueError, TypeError, KeyError) as error:
            raise TandemError(f"the hand-off record is damaged ({type(error).__name__})") from error
