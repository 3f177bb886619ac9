"""Recognises a whole data set that was saved as one JSON object, and so looks like one row."""

from rollout_worker.tasks.layout import Layout
from rollout_worker.tasks.rows import FINE_TUNING_COLUMNS, NEMO_GYM_COLUMN, Row, plain_name, prompt_names

_FROM_PANDAS = 'save it with to_json(path, orient="records", lines=True)'


def refuse_columns(row: Row) -> None:
    """Raises `ValueError` for what `DataFrame.to_json` writes by default: each column by row number."""
    first = next(iter(row.values()), None)
    if not (isinstance(first, dict) and first and all(key.isdecimal() for key in first)):
        return
    if all(isinstance(column, dict) and column.keys() == first.keys() for column in row.values()):
        raise ValueError(
            f"this object is a whole table, column by column, as pandas writes one; {_FROM_PANDAS}"
        )


def wrapper_complaint(row: Row, layout: Layout) -> str | None:
    """What to say of a row that could not be read, if it is a wrapper around the real rows."""
    names = {*prompt_names(layout.prompt_column), *FINE_TUNING_COLUMNS}

    def has_prompt(columns: object) -> bool:
        return isinstance(columns, dict | list) and any(plain_name(str(name)) in names for name in columns)

    if layout.template or NEMO_GYM_COLUMN in row or has_prompt(row):
        return None
    if has_prompt(row.get("columns")) and isinstance(row.get("data"), list):
        return f"this object is a whole table, as pandas writes one; {_FROM_PANDAS}"
    for key, items in row.items():
        if isinstance(items, list) and items and isinstance(items[0], dict) and has_prompt(items[0]):
            return f"the tasks are in a list under {key!r}; save only that list"
    return None
