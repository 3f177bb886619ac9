"""Chat messages, as a request gives them."""

from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from rollout_schemas import mistakes
from rollout_schemas.requests.body import Body, Items


class TextPart(Body):
    """One piece of a message's content."""

    type: Literal["text", "input_text", "output_text"] = Field(
        description="The kind of part. All three mean plain text."
    )
    text: str = Field(description="The text.")

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, value: Any) -> Any:
        kind = value.get("type") if isinstance(value, dict) else None
        if isinstance(kind, str) and any(word in kind for word in mistakes.MEDIA_WORDS):
            raise mistakes.error_at(
                "type", f"a part of type {kind[:40]!r} cannot be taken: {mistakes.NO_MEDIA}"
            )
        return value


class ImageUrl(Body):
    """Holds an image's file."""

    url: str = Field(description="`data:image/png;base64,...`, or JPEG, GIF or WebP. No other URL is taken.")
    detail: Literal["auto"] | None = Field(
        default=None, description="The model server's settings decide an image's resolution."
    )


class ImagePart(Body):
    """An image in a user's or a tool's message. It needs `model.images`."""

    type: Literal["image_url"] = Field(description="The kind of part.")
    image_url: ImageUrl = Field(description="The image.")


def _text_or_image(value: Any, _union: ValidatorFunctionWrapHandler) -> Any:
    """So that an error names the bad field, not both sides of the union."""
    kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
    return (ImagePart if kind == "image_url" else TextPart).model_validate(value)


class ChatFunction(Body):
    """The tool that a call names, and its arguments."""

    name: str = Field(description="The tool's name.")
    arguments: dict[str, Any] | str = Field(
        default={}, description="The arguments, as an object or as JSON text."
    )


class ChatToolCall(Body):
    """A tool call in an assistant's message. Further keys, such as `id`, reach the chat template."""

    model_config = ConfigDict(extra="allow")

    function: ChatFunction = Field(description="The tool and its arguments.")


def _text_or_list_of(item: Any) -> WrapValidator:
    """Validate `str | list[item]` so that an error names the bad item, not both sides of the union."""
    validate_items = TypeAdapter[Any](Items[item]).validator.validate_python

    def validate(value: Any, _union: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, str):
            return value
        if mistakes.holds_ids(value):
            raise ValueError(mistakes.NO_IDS)
        if isinstance(value, list):
            return validate_items(value)
        raise ValueError("must be text or a list")

    return WrapValidator(validate)


class ChatMessage(Body):
    """A message. Further keys, such as `name` or `reasoning_content`, reach the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"] = Field(description="Who is speaking.")
    content: (
        Annotated[
            str | list[TextPart | ImagePart],
            _text_or_list_of(Annotated[TextPart | ImagePart, WrapValidator(_text_or_image)]),
        ]
        | None
    ) = Field(
        default=None,
        description="Text, or a list of text and image parts. It may be null in a message with tool calls.",
    )
    tool_calls: Items[ChatToolCall] | None = Field(
        default=None, description="The calls that the assistant made in this message."
    )


Conversation = Annotated[str | list[ChatMessage], _text_or_list_of(ChatMessage)]
