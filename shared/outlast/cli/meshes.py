"""`outlast meshes`."""

from typing import Annotated, Any

import typer

from outlast.cli.common import group
from outlast.cli.output import AsJson, echo_result, echo_table
from outlast.cli.spend import Usd, caps
from outlast.client import Client
from outlast.wire.mesh import Mesh

app = group("List, budget and pause meshes of agents.")


@app.command("list")
def list_meshes(as_json: AsJson = False) -> None:
    """List the deployed meshes."""
    meshes = list(Client().meshes())
    echo_table(meshes, as_json, "MESH KINDS PER TOKENS SPENT USD-MICROS SPENT", map(_row, meshes))


def _row(mesh: Mesh) -> list[object]:
    columns = ("per", "tokens", "spent_tokens", "cost_usd_micros", "spent_usd_micros")
    return [mesh.mesh, ",".join(mesh.kinds), *(getattr(mesh.budget, name, None) for name in columns)]


@app.command()
def set_budget(
    mesh: str,
    per: Annotated[str, typer.Argument(help="`day`, `month`, or a window in seconds.")] = "day",
    tokens: int | None = None,
    usd: Usd = None,
    as_json: AsJson = False,
) -> None:
    """Set a mesh's budget, in place of any that it has."""
    period: Any = int(per) if per.isdecimal() else per
    echo_result(Client().set_mesh_budget(mesh, period, **caps(tokens, usd)), as_json, "Set.")


@app.command()
def remove_budget(mesh: str, as_json: AsJson = False) -> None:
    """Remove a mesh's budget."""
    echo_result(Client().set_mesh_budget(mesh, "day"), as_json, "Removed.")


@app.command()
def pause(mesh: str, reason: str | None = None, tenant: str | None = None, as_json: AsJson = False) -> None:
    """Interrupt and pause every agent of a mesh."""
    change = Client().pause_mesh(mesh, reason, tenant=tenant)
    echo_result(change, as_json, f"Paused {change.agents} agents.")


@app.command()
def resume(mesh: str, tenant: str | None = None, as_json: AsJson = False) -> None:
    """Resume every paused agent of a mesh."""
    change = Client().resume_mesh(mesh, tenant=tenant)
    echo_result(change, as_json, f"Resumed {change.agents} agents.")
