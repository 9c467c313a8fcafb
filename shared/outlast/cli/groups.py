"""Command groups whose bare name lists, so that `outlast runs` is `outlast runs list`."""

from typing import Any

import typer
from typer.core import TyperGroup


class _ListsByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = not args or (args[0].startswith("-") and args[0] != "--help")
        return super().parse_args(ctx, ["list", *args] if lists else args)


def group(help: str) -> typer.Typer:
    return typer.Typer(cls=_ListsByDefault, help=help, rich_markup_mode=None)
