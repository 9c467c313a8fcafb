"""What the commands share: their common parameters, and groups that list by default."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

AgentId = Annotated[str, typer.Argument(metavar="KIND/NAME")]
Limit = Annotated[int, typer.Option(min=1)]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]


class _ListsByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = not args or (args[0].startswith("-") and args[0] != "--help")
        return super().parse_args(ctx, ["list", *args] if lists else args)


def group(help: str) -> typer.Typer:
    """Its bare name lists, so that `outlast runs` is `outlast runs list`."""
    return typer.Typer(cls=_ListsByDefault, help=help)
