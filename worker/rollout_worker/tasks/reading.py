"""Reads a task file into requests. A row that cannot be used is named by file and line."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollout_schemas import GroupRequest
from rollout_schemas.codec import parse_untrusted_json
from rollout_worker.errors import SetupError, explain
from rollout_worker.text_files import open_text


def read_requests(path: Path, prompt_column: str | None) -> Generator[tuple[int, dict[str, Any]]]:
    """Each line is a request. Keys that a request does not have, such as `answer`, go into its `data`."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if text := line.strip().removeprefix("\ufeff"):  # joined files have a mark at each seam
                place = f"{path}:{number}"
                try:
                    yield number, _request(parse_untrusted_json(text), prompt_column or "prompt")
                except ValidationError as error:
                    raise SetupError(f"{place}: {explain(error, GroupRequest)[1]}") from None
                except ValueError as error:
                    raise SetupError(f"{place}: {error}; each line must be one JSON object") from None


def _request(row: Any, prompt_column: str) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise ValueError(f"found a {type(row).__name__}")
    row["prompt"] = row.pop(prompt_column, None)
    fields = {
        key: value for key, value in row.items() if key in GroupRequest.model_fields and value is not None
    }
    columns = {key: value for key, value in row.items() if key not in GroupRequest.model_fields}
    if isinstance(data := fields.get("data", {}), dict):
        fields["data"] = columns | data
    if type(fields.get("task_id")) is int:
        fields["task_id"] = str(fields["task_id"])
    GroupRequest.model_validate(fields)
    return fields
