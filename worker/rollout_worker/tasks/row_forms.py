"""Decides which of a row's columns is the prompt, which are the request's own fields, and which are data."""

import functools
import logging
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from rollout_schemas import GroupRequest, cells
from rollout_worker.errors import explain
from rollout_worker.nemo_gym import rows as nemo_gym
from rollout_worker.tasks import answers, conversations, image_columns
from rollout_worker.tasks.columns import is_empty
from rollout_worker.tasks.layout import Layout
from rollout_worker.tasks.rows import (
    FINE_TUNING_COLUMNS,
    NEMO_GYM_COLUMN,
    USUAL_PROMPT_COLUMNS,
    Row,
    no_prompt_complaint,
    plain_name,
)

logger = logging.getLogger(__name__)

# Any small whole number passes for these, so a data set's own would go unnoticed.
_EASILY_MISTAKEN = {"n": "the number of rollouts", "max_turns": "the limit on turns"}
_PARTS_OF_A_PROMPT = ("input", "context", "passage", "choices", "options", "system", "system_prompt")
_CONTINUE = "continue_final_message"
# Not the name of any column.
_FROM_TEMPLATE = ""


class ReadRow(NamedTuple):
    """A checked request, with only the fields that the row gives.

    `identity` lacks what is derived from the row's columns: the answer, the switch, and a Gym row's joined
    prompt. Stored feeds know their tasks by it, so finding an answer in one more place must not change it.
    """

    fields: Row
    identity: Row


class RowForms:
    """Reads the rows of a data set as requests. Each row may have a layout of its own."""

    def __init__(self, name: str, layout: Layout) -> None:
        self._name, self.layout = name, layout
        self._data_columns = set(map(plain_name, layout.data_columns))
        self._marks_need_images = layout.takes_images and self._data_columns.isdisjoint(image_columns.COLUMNS)
        self._field_readers = {
            name: read for name, read in cells.FIELD_READERS.items() if name not in self._data_columns
        }
        self._unwarned = dict(_EASILY_MISTAKEN)
        self._has_warned_of_parts = False
        self._plain = functools.lru_cache(maxsize=1024)(plain_name)

    def read(self, row: Row, folder: Path) -> ReadRow:
        """An image's path is from `folder`. Raises `ValueError`."""
        images: list[bytes] = []
        if self.layout.takes_images:
            row, images = image_columns.take_images(row, self._data_columns, folder)
        columns = {self._plain(column): value for column, value in row.items()}
        continues = self._continues(row)
        reference = None
        if template := self.layout.template:
            source, form = None, "prompt" if "prompt" in columns else _FROM_TEMPLATE
            fields: Row = {"prompt": template.fill(row)}
        else:
            source = self._prompt_source(row)
            form = self._plain(source)
            if is_empty(row[source]):
                raise ValueError(f"{source}: the prompt is empty")
            if form == NEMO_GYM_COLUMN:
                fields = _read(source, functools.partial(nemo_gym.task_fields, row), row[source])
            elif messages := _read(source, functools.partial(self._conversation, form, columns), row[source]):
                if conversations.ends_in_reply(messages) and not continues:
                    reference = messages.pop().get("content")
                    if not messages:
                        raise ValueError(f"{source}: there is no message before the reply")
                fields, source = {"prompt": messages}, None  # so the column stays in the data
            else:
                fields = {"prompt": _read(source, cells.prompt, row[source])}
                if form != "prompt" and not self._has_warned_of_parts:
                    self._warn_of_lost_parts(fields["prompt"], form, columns)
        if images or self._marks_need_images:
            fields["prompt"] = image_columns.with_images(fields["prompt"], images)
        for column, value in row.items():
            if column != source:
                self._place(fields, column, value, row)
        if form != "prompt":
            self._warn_of_mistakes(fields)
        # A reward that was written for TRL's or NeMo Gym's rows expects the answer as it is there.
        if form not in ("prompt", NEMO_GYM_COLUMN) and isinstance(fields.get("data", {}).get("answer"), str):
            fields["data"]["answer"] = answers.gsm8k_answer(fields["data"]["answer"])
        derived = self._answer_fields(fields.get("data", {}), row, columns, form, reference)
        if form == NEMO_GYM_COLUMN:
            derived["prompt"] = _read(form, nemo_gym.joined_prompt, fields)
        if continues and conversations.ends_in_reply(fields["prompt"]):
            derived[_CONTINUE] = True
        _check(fields | derived, row)
        return ReadRow(fields | derived, fields)

    def _continues(self, row: Row) -> bool:
        stated = None if _CONTINUE in self._data_columns else str(row.get(_CONTINUE)).strip().lower()
        return stated == "true" or (stated != "false" and self.layout.continue_final_message)

    def _conversation(self, form: str, columns: Row, value: Any) -> list[Row] | None:
        """The messages of a row in a fine-tuning layout. A column that the user names is read as it is."""
        messages = conversations.sharegpt_messages(value)
        if messages is None and form in FINE_TUNING_COLUMNS and not self.layout.prompt_column:
            if isinstance(given := cells.prompt(value), list):
                messages = given
            elif form == "instruction":
                messages = conversations.alpaca_messages(columns)
        return messages and conversations.with_system(messages, columns)

    def _answer_fields(self, data: Row, row: Row, columns: Row, form: str, reference: Any) -> Row:
        own = data.get("answer")
        if self.layout.answer_column:
            answer = answers.named_answer(row, self.layout.answer_column)
            displaced = {} if is_empty(own) or own == answer else {"original_answer": own}
            return {"data": displaced | data | {"answer": answer}}
        if form == NEMO_GYM_COLUMN or not is_empty(own):
            return {}
        answer = answers.usual_answer(columns)
        if answer is None:
            reply = conversations.alpaca_reply(columns) if form == "instruction" else reference
            answer = answers.without_working(reply)
        return {} if is_empty(answer) else {"data": data | {"answer": answer}}

    def _prompt_source(self, row: Row) -> str:
        if (wanted := self.layout.prompt_column) and wanted in row:
            return wanted
        columns = {self._plain(column): column for column in row}
        if wanted:
            found = [columns[name] for name in [self._plain(wanted)] if name in columns]
        elif own := [
            name if name in row else columns[name] for name in (NEMO_GYM_COLUMN, "prompt") if name in columns
        ]:
            return own[-1] if is_empty(row[own[0]]) else own[0]
        else:
            found = [columns[name] for name in USUAL_PROMPT_COLUMNS if name in columns]
            others = [columns[name] for name in FINE_TUNING_COLUMNS if name in columns]
            found = found or [column for column in others if not is_empty(row[column])][:1] or others[:1]
        if len(found) != 1:
            raise ValueError(no_prompt_complaint(list(row), wanted))
        return found[0]

    def _place(self, fields: Row, column: str, value: Any, row: Row) -> None:
        table, _, key = column.partition(".")
        if read := self._field_readers.get(column):
            if not is_empty(value):
                _set_field(fields, column, _read(column, read, value))
        elif key and table == "sampling":
            if value is not None:
                read = functools.partial(cells.sampling_setting, key)
                _set_key(fields, table, key, _read(column, read, value))
        elif key and table == "data":
            _set_key(fields, table, key, value)
        elif self._plain(column) == "answer" and "answer" not in row:  # the built-in rewards need this name
            _set_key(fields, "data", "answer", value)
        elif value is not None or column not in (NEMO_GYM_COLUMN, "prompt"):
            _set_key(fields, "data", column, value)

    def _warn_of_mistakes(self, fields: Row) -> None:
        for name in self._unwarned.keys() & fields.keys():
            meaning = self._unwarned.pop(name)
            logger.warning("%s: the column %r sets %s. %s", self._name, name, meaning, _how_to_keep(name))

    def _warn_of_lost_parts(self, prompt: Any, form: str, columns: Row) -> None:
        for name in _PARTS_OF_A_PROMPT:
            part = columns.get(name)
            text = part[0] if isinstance(part, list) and part else part
            if name != form and isinstance(prompt, str) and not is_empty(text) and str(text) not in prompt:
                self._has_warned_of_parts = True
                marks = f"{{{name}}}"
                if name in ("choices", "options") and isinstance(part, list):  # `choice` grades by letter
                    letters = enumerate(string.ascii_uppercase[: len(part)])
                    marks = " ".join(f"({letter}) {{{name}.{index}}}" for index, letter in letters)
                logger.warning(
                    "%s: the column %r is not in the prompt. If the model needs it, pass --prompt-template "
                    "'{%s} %s' (prompt_template in the config)",
                    *(self._name, name, form, marks),
                )


def _how_to_keep(column: str) -> str:
    return (
        f"If it is the task's own data, rename it data.{column}, or pass --data-column {column} "
        "(data_columns in the config)"
    )


def _read(column: str, read: Callable[[Any], Any], value: Any) -> Any:
    try:
        return read(value)
    except ValueError as error:
        advice = f". {_how_to_keep(column)}" if column in cells.FIELD_READERS else ""
        raise ValueError(f"{column}: {error}{advice}") from None


def _set_field(fields: Row, name: str, value: Any) -> None:
    if name not in ("data", "sampling"):
        fields[name] = value
    elif isinstance(value, dict):
        for key, item in value.items():
            _set_key(fields, name, key, item)
    else:
        raise ValueError(f"{name}: must be an object of keys and values. {_how_to_keep(name)}")


def _set_key(fields: Row, table: str, key: str, value: Any) -> None:
    values = fields.setdefault(table, {})
    if values.get(key) is None:
        values[key] = value
    elif value is not None and value != values[key]:
        raise ValueError(f"{table}.{key} is given twice, with different values; remove or rename one")


def _check(fields: Row, row: Row) -> None:
    try:
        GroupRequest.model_validate(fields)
    except ValidationError as error:
        field, message = explain(error, GroupRequest)
        is_collision = field in row and field not in ("prompt", "data")
        raise ValueError(f"{message}. {_how_to_keep(str(field))}" if is_collision else message) from None
