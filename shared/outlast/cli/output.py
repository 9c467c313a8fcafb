"""What the commands print. A model's text cannot drive the terminal."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from outlast.text import visible

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def echo(text: str = "", *, err: bool = False) -> None:
    typer.echo(visible(text), err=err)


def echo_json(value: object) -> None:
    echo(json.dumps(to_jsonable_python(value), indent=2, ensure_ascii=False))


def echo_result(value: object, as_json: bool, text: str) -> None:
    if as_json:
        echo_json(value)
    else:
        echo(text)


def echo_table(items: Sequence[BaseModel], as_json: bool, headings: str, rows: Iterable[Sequence[object]]) -> None:
    """The items as JSON, or else their rows."""
    if as_json:
        echo_json(items)
        return
    table = [headings.split(), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        echo("  ".join(map(str.ljust, cells, widths)).rstrip())


def inline(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def json_value(text: str | bytes) -> Any:
    value = json.loads(text)
    json.dumps(value, allow_nan=False)  # Python reads NaN and 1e999, which no request can carry
    return value


def json_argument(text: str | bytes) -> Any:
    try:
        return json_value(text)
    except ValueError as error:
        raise typer.BadParameter(f"not valid JSON: {error}") from None


def json_object(text: str | bytes) -> dict[str, Any]:
    if not isinstance(value := json_argument(text), dict):
        raise typer.BadParameter("not a JSON object")
    return value


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    return "-" if value in (None, "") else visible(str(value)).replace("\n", "\\n")
