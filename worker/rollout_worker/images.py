"""Images in messages. They are checked and named by their hash, and never decoded here.

A message's `content` is always text. One with images also has `images`: for each its `sha256`, and `at`, the
index in `content` before which it stands. Child processes and the client use this module too.
"""

import base64
import hashlib
import io
import re
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, TypeAlias

from rollout_worker.image_spool import size_of

Message: TypeAlias = dict[str, Any]
# Texts and image files, in the order in which the model reads them.
Parts: TypeAlias = list[str | bytes]

MAX_IMAGE_BYTES = 16 * 2**20
MAX_GROUP_IMAGE_BYTES = 256 * 2**20
ROLES_WITH_IMAGES = ("user", "tool")
IMAGES_ARE_OFF = (
    "this worker gives the model only text. Remove it, or describe it in text; for a vision model, set "
    "model.images = true"
)
SHA256 = re.compile("[0-9a-f]{64}")

# None of these can hold a script, as SVG can.
_FORMATS = {
    "png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "jpeg": re.compile(rb"\xff\xd8\xff"),
    "gif": re.compile(rb"GIF8[79]a.{7}", re.DOTALL),
    "webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
}
_END_MARKS = {"png": b"IEND", "jpeg": b"\xff\xd9"}
_SEARCHED_DEPTH = 4
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def format_of(content: bytes) -> str | None:
    """By the file's own first bytes, whatever it was said to be."""
    return next((name for name, start in _FORMATS.items() if start.match(content)), None)


def checked(content: bytes) -> bytes:
    """Raises `ValueError`. Damage inside a file is found by the model server, which decodes it."""
    if len(content) > MAX_IMAGE_BYTES:
        raise ValueError(f"the image is over {MAX_IMAGE_BYTES >> 20} MiB; scale it down")
    if (name := format_of(content)) is None:
        raise ValueError("the image is not a PNG, JPEG, GIF or WebP file")
    if content.rfind(_END_MARKS.get(name, b"")) < 0:
        raise ValueError(f"the {name.upper()} file is cut short")
    return content


def from_base64(text: str) -> bytes:
    """Raises `ValueError`."""
    try:
        content = base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ValueError("the image is not valid base64") from None
    return checked(content)


def from_url(url: object) -> bytes:
    """Raises `ValueError`. Neither the worker nor a model server is ever made to fetch an address."""
    if not (isinstance(url, str) and (start := _DATA_URL.match(url))):
        raise ValueError('an image\'s URL must be "data:image/...;base64,...". No other URL is fetched')
    return from_base64(url[start.end() :])


def as_url(content: bytes) -> str:
    return f"data:image/{format_of(content)};base64,{base64.b64encode(content).decode()}"


def as_part(content: bytes) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": as_url(content)}}


def is_image_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image_url", "input_image", "image")


def from_part(part: Mapping[str, Any]) -> bytes:
    """The image in a part of OpenAI's, Anthropic's, MCP's or transformers' form. Raises `ValueError`."""
    source = part.get("source") or part
    if isinstance(source, dict) and isinstance(source.get("data"), str):
        return from_base64(source["data"])
    value = part.get("image_url") or part.get("image") or part.get("url")
    if _is_pillow_image(value):
        return _encoded(value)
    return from_url(value.get("url") if isinstance(value, dict) else value)


def parts_in(result: object) -> Parts | None:
    """What users' code has returned, or None if it holds no image. Raises `ValueError`."""
    items = result if isinstance(result, list | tuple) else [result]
    if any(map(_is_image, items)):
        return [_part(item) for item in items]
    if _holds_image(items, _SEARCHED_DEPTH):  # as text, the model would get only its repr
        raise ValueError(
            "it is inside a dict or a list; return the image, or a flat list of texts and images"
        )
    return None


def flattened(parts: Iterable[str | bytes], images: MutableMapping[str, bytes]) -> Message:
    """A message's `content`, and its `images` if it has any. Their files are added to `images`.

    Raises `ValueError` if that would then hold too much.
    """
    texts, references, size_chars = [], [], 0
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
            size_chars += len(part)
        else:
            sha256 = hashlib.sha256(part).hexdigest()
            add_images(images, {sha256: part})
            references.append({"sha256": sha256, "at": size_chars})
    return {"content": "".join(texts), **({"images": references} if references else {})}


def add_images(images: MutableMapping[str, bytes], more: Mapping[str, bytes]) -> None:
    """Raises `ValueError`, and adds none, if they would be too many for one group."""
    new = {sha256: content for sha256, content in more.items() if sha256 not in images}
    held_bytes = sum(size_of(images, sha256) for sha256 in images) if new else 0
    if held_bytes + sum(map(len, new.values())) > MAX_GROUP_IMAGE_BYTES:
        raise ValueError(f"one group's images may take {MAX_GROUP_IMAGE_BYTES >> 20} MiB; scale them down")
    images.update(new)


def split(message: Message) -> list[str]:
    """The texts before, between and after a message's images."""
    places = [0, *(image["at"] for image in message["images"])]
    return [message["content"][start:end] for start, end in zip(places, [*places[1:], None], strict=True)]


def parts_of(message: Message, images: Mapping[str, bytes]) -> Parts:
    """The reverse of `flattened`."""
    if not message.get("images"):
        return [message["content"]]
    first, *later = split(message)
    parts: Parts = [first]
    for image, text in zip(message["images"], later, strict=True):
        parts += images[image["sha256"]], text
    return list(filter(None, parts))


def with_urls(messages: list[Message], images: Mapping[str, bytes]) -> list[Message]:
    """In OpenAI's form, so that an agent can send them on as they are."""

    def whole(message: Message) -> Message:
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else as_part(part)
            for part in parts_of(message, images)
        ]
        return {key: value for key, value in message.items() if key != "images"} | {"content": content}

    return [whole(message) if message.get("images") else message for message in messages]


def hashes_in(messages: Iterable[Message]) -> list[str]:
    """In order, with repeats. A message that was only scored may have an `images` key of its own."""
    return [
        image["sha256"]
        for message in messages
        if isinstance(message.get("images"), list)
        for image in message["images"]
        if isinstance(image, dict) and SHA256.fullmatch(str(image.get("sha256")))
    ]


def _part(item: Any) -> str | bytes:
    if is_image_part(item):
        return from_part(item)
    if _is_pillow_image(item):
        return _encoded(item)
    if isinstance(item, bytes):
        return checked(item)
    text = item.get("text") if isinstance(item, dict) else item
    if not isinstance(text, str):
        raise ValueError(f"beside an image there can be only text, not a {type(item).__name__}")
    return text


def _is_image(item: object) -> bool:
    return is_image_part(item) or _is_pillow_image(item) or _is_file(item)


def _holds_image(value: object, depth: int) -> bool:
    """A part is not looked for: in a tool's JSON, `"type": "image"` may be only data."""
    if depth and isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return any(_holds_image(item, depth - 1) for item in items)
    return _is_pillow_image(value) or _is_file(value)


def _is_file(item: object) -> bool:
    return isinstance(item, bytes) and format_of(item) is not None


def _is_pillow_image(item: object) -> bool:
    return type(item).__module__.startswith("PIL.") and hasattr(item, "save")


def _encoded(image: Any) -> bytes:
    file = io.BytesIO()
    try:
        image.save(file, "PNG")
    except (OSError, SyntaxError) as error:
        raise ValueError(f"the image cannot be saved as PNG: {error}") from None
    return checked(file.getvalue())
