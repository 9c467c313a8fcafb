"""What the commands share: their common parameters, and groups that list by default."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

AgentId = Annotated[str, typer.Argument(metavar="KIND/NAME")]
Limit = Annotated[int, typer.Option(min=1)]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]
Moment = Annotated[str | None, typer.Option(help="How long ago, such as 90m, 2h or 3d; or an ISO time, in UTC.")]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def moment(text: str | None, *, ahead: bool = False) -> datetime | None:
    if span := re.fullmatch(r"([0-9]{1,5})([smhd])", text or ""):
        return datetime.now(UTC) + timedelta(**{_UNITS[span[2]]: int(span[1])}) * (1 if ahead else -1)
    try:
        return None if text is None else datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is neither an ISO time nor one such as 2h") from None


class _ListsByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = not args or (args[0].startswith("-") and args[0] != "--help")
        return super().parse_args(ctx, ["list", *args] if lists else args)


def group(help: str) -> typer.Typer:
    """Its bare name lists, so that `outlast runs` is `outlast runs list`."""
    return typer.Typer(cls=_ListsByDefault, help=help)
