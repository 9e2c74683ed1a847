"""What a family of models does with its images and videos."""

from collections.abc import Mapping
from typing import Any, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tandem.core.errors import RequestError, first_validation_error, short_repr
from tandem.media.attachment import Kind, Layout
from tandem.media.formats.images import Still
from tandem.media.formats.video_source import Clip

FIELD = "mm_processor_kwargs"


class Budget(BaseModel):
    """A request's mm_processor_kwargs. Null means the same as absent."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        if unknown := [name for name in given if name not in cls.model_fields]:
            known = ", ".join(cls.model_fields)
            raise RequestError(
                FIELD, f"{FIELD} has {short_repr(unknown[0])}; this model takes {known}"
            )
        try:
            return cls.model_validate({k: v for k, v in given.items() if v is not None})
        except ValidationError as error:
            raise RequestError(
                FIELD, "{}.{} {}".format(FIELD, *first_validation_error(error))
            ) from None


Settings = TypeVar("Settings")


class Processor(Protocol[Settings]):
    placeholders: Mapping[Kind, str]  # the token that pictures stand on, for each kind it takes
    spellings: Mapping[str, Kind]  # what chat templates write for an attachment

    def settings(self, budget: Mapping[str, Any]) -> Settings:
        """The model's own, as changed by a request's mm_processor_kwargs."""

    def image(self, still: Still, settings: Settings) -> Layout: ...

    def video(self, clip: Clip, settings: Settings) -> Layout: ...
