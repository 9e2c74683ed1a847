"""The hand-off record: all that an actor needs, besides the blocks, to go on with a request."""

from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import msgpack

from tandem.core.errors import TandemError
from tandem.core.fingerprint import Fingerprint
from tandem.core.output_tokens import PackedScores, PromptReport, Tokens
from tandem.core.pictures import Picture, Size
from tandem.core.reasoning import Reasoning
from tandem.core.request import Request
from tandem.core.sampling_params import SamplingParams

VERSION = 8


@dataclass(frozen=True)
class HandoffRecord:
    """The blocks hold all the request's tokens but the last. Its pictures go without their
    pixels, and give the position offset."""

    fingerprint: Fingerprint
    request: Request  # with all its tokens so far
    generated: Tokens  # the ones that the sender generated

    def pack(self) -> bytes:
        new, request = self.generated, self.request.without_pixels()
        plain = {
            "params": request.params.model_dump(),
            "pictures": [*map(astuple, request.pictures)],
        }
        report = new.prompt and _pack_report(new.prompt)
        return msgpack.packb(
            {
                "version": VERSION,
                "fingerprint": asdict(self.fingerprint),
                "request": vars(request) | plain,
                "made": [new.index, new.logprobs, new.finish_reason, new.tops, report],
            }
        )

    @classmethod
    def unpack(cls, data: bytes, own: Fingerprint) -> "HandoffRecord":
        """Refuses a record that is damaged, of another version, or from other weights or blocks."""
        try:
            fields = msgpack.unpackb(data, use_list=False, strict_map_key=False)
            if (version := fields["version"]) != VERSION:
                raise TandemError(f"version is {VERSION} here but {version!r} at the sender")
            own.require_same(Fingerprint(**fields["fingerprint"]))
            request = _unpack_request(fields["request"])
            return cls(own, request, _unpack_tokens(request, *fields["made"]))
        except (ValueError, TypeError, KeyError) as error:
            raise TandemError(f"the hand-off record is damaged ({type(error).__name__})") from error


def _pack_report(report: PromptReport) -> tuple[object, ...]:
    """The receiver passes the scores on without unpacking them, which would pause its streams."""
    return report.cached_tokens, len(report.scores), PackedScores.of(report.scores).parts


def _unpack_report(cached_tokens: int, length: int, parts: tuple[bytes, ...]) -> PromptReport:
    return PromptReport(cached_tokens, PackedScores(length, parts) if length else ())


def _unpack_request(fields: dict[str, Any]) -> Request:
    reasoning = fields["reasoning"] and Reasoning(*fields["reasoning"])
    params = SamplingParams(**fields["params"])
    pictures = tuple(Picture(Size(*size), *rest) for size, *rest in fields["pictures"])
    return replace(Request(**fields), params=params, reasoning=reasoning, pictures=pictures)


def _unpack_tokens(
    request: Request, index: int, logprobs: Any, finish_reason: Any, tops: Any, prompt: Any
) -> Tokens:
    ids = list(request.tokens[request.prompt_length + index :])
    report = prompt and _unpack_report(*prompt)
    return Tokens(request.id, index, ids, list(logprobs), finish_reason, list(tops), report)
