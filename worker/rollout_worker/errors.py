"""The failures that are told to a person, and how they are worded."""

import difflib
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias, get_args

from pydantic import BaseModel, ValidationError

RefusalCode: TypeAlias = Literal[
    "bad_json",
    "unauthorized",
    "forbidden",
    "not_found",
    "method_not_allowed",
    "request_timeout",
    "conflict",
    "too_large",
    "invalid_request",
    "too_many_groups",
    "internal_error",
    "unavailable",
    "store_unavailable",
]


class SetupError(Exception):
    """Something that the user has to change before the worker can run. The message says what."""


class Refusal(Exception):
    """A request that the worker turns down, having changed nothing."""

    def __init__(self, code: RefusalCode, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field


def suggest(name: str, known: Iterable[str]) -> str:
    """The nearest known name, or else all of them."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name[:256].lower(), names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"known: {', '.join(names) or 'none'}"


def explain(error: ValidationError, model: type[BaseModel]) -> tuple[str | None, str]:
    """Return the dotted field and a message for one problem. A misspelt key explains most others."""
    problems = error.errors(include_url=False, include_input=False)
    problem = next((item for item in problems if item["type"] == "extra_forbidden"), problems[0])
    path = [part for part in problem["loc"] if part != "[key]"]
    field = ".".join(str(part)[:100] for part in path) or None
    if problem["type"] == "extra_forbidden":
        text = f"unknown key; {suggest(str(path[-1]), _keys_at(model, path[:-1]))}"
    elif problem["type"] == "model_type":
        text = "must be a table of keys and values"
    else:
        text = problem["msg"].removeprefix("Value error, ")
    if problem["loc"][-1:] == ("[key]",):
        text = f"as a name, it {text.removeprefix('String ').removeprefix('Input ')}"
    return field, f"{field}: {text}" if field else text


def _keys_at(model: type[BaseModel], path: Iterable[str | int]) -> Iterable[str]:
    in_table = False
    for part in path:
        if not in_table and part in model.model_fields:
            annotation = model.model_fields[str(part)].annotation
            in_table = getattr(annotation, "__origin__", None) is dict
            model = _model_in(annotation) or model
        else:
            in_table = False
    return model.model_fields


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
