"""`outlast init`."""

from pathlib import Path
from typing import Annotated

import typer

from outlast.cli.output import say
from outlast.scaffold import write_project


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it is missing.")]) -> None:
    """Start a project: an agent, its test and a CDK app that deploys it."""
    for path in write_project(folder):
        say(f"Wrote {path}")
    say(f"\n{folder / 'README.md'} has the commands to test, run and deploy it.")
