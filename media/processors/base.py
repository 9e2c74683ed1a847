"""The interface of a multimodal processor, which lays out and resizes a family's media."""

from collections.abc import Mapping
from typing import Any, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tandem.core.errors import RequestError, first_validation_error, short_repr
from tandem.media.attachment import MediaLayout, Modality
from tandem.media.formats.images import ImageFile
from tandem.media.formats.video_source import VideoSource

KWARGS_FIELD = "mm_processor_kwargs"


class ProcessorKwargs(BaseModel):
    """A request's mm_processor_kwargs. Null means the same as absent."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, mm_kwargs: Mapping[str, Any]) -> Self:
        if unknown := [name for name in mm_kwargs if name not in cls.model_fields]:
            known = ", ".join(cls.model_fields)
            raise RequestError(
                KWARGS_FIELD,
                f"{KWARGS_FIELD} has {short_repr(unknown[0])}; this model takes {known}",
            )
        try:
            return cls.model_validate({k: v for k, v in mm_kwargs.items() if v is not None})
        except ValidationError as error:
            raise RequestError(
                KWARGS_FIELD, "{}.{} {}".format(KWARGS_FIELD, *first_validation_error(error))
            ) from None


Settings = TypeVar("Settings")


class MultiModalProcessor(Protocol[Settings]):
    placeholders: Mapping[Modality, str]  # the token that pictures replace, for each modality
    template_placeholders: Mapping[str, Modality]  # what chat templates write for an attachment

    def settings(self, mm_kwargs: Mapping[str, Any]) -> Settings:
        """The model's settings, overridden by a request's mm_processor_kwargs."""

    def image_layout(self, image: ImageFile, settings: Settings) -> MediaLayout: ...

    def video_layout(self, video: VideoSource, settings: Settings) -> MediaLayout: ...
