"""`outlast kinds`, `outlast profile`, `outlast sampling-policy` and `outlast refine-policy`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from outlast.cli.output import AsJson, echo_json, echo_result, echo_table, inline, json_object, json_value
from outlast.client import Client
from outlast.client.improving import PolicyName
from outlast.wire.kinds import Policy, Profile, VersionSummary

OverlayFile = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The overlay, as JSON.")]
Settings = Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="As in auto_adopt.parts='[\"skills\"]'.")]

profile = typer.Typer(help="List, compare, activate and roll back a kind's overlays.", no_args_is_help=True)


def list_kinds(as_json: AsJson = False) -> None:
    """List the kinds of agent that are deployed."""
    kinds = Client().kinds()
    echo_result(kinds, as_json, "\n".join(kinds))


@profile.command("list")
def list_versions(kind: str, as_json: AsJson = False) -> None:
    """List a kind's overlays."""
    versions = list(Client().versions(kind))
    echo_table(versions, as_json, "VERSION STATE AT AUTHOR", ((v.version, _state(v), v.at, v.author) for v in versions))


def _state(version: VersionSummary) -> str | None:
    waiting = f"awaiting_approval ({version.held_for})" if version.awaiting_run_id else None
    return "active" if version.active else waiting


@profile.command()
def show(kind: str, version: str, as_json: AsJson = False) -> None:
    """Show an overlay."""
    found = Client().version(kind, version)
    echo_json(found if as_json else found.overlay)


@profile.command()
def store(kind: str, file: OverlayFile, as_json: AsJson = False) -> None:
    """Store an overlay, inactive."""
    stored = Client().store_overlay(kind, json_object(file.read_bytes()))
    echo_result(stored, as_json, f"Stored as {stored.version}.")


@profile.command()
def diff(kind: str, before: str, after: str, as_json: AsJson = False) -> None:
    """Show the parts that differ. `none` is the bare profile."""
    found = Client().diff_versions(kind, _version(before), _version(after))
    lines = [f"{part}\n- {inline(change['from'])}\n+ {inline(change['to'])}" for part, change in found.changes.items()]
    echo_result(found, as_json, "\n".join(lines) or "They are the same.")


@profile.command()
def activate(
    kind: str,
    version: str,
    expected: Annotated[str | None, typer.Option(help="The version that you take to be active, or `none`.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a version the active one."""
    client = Client()
    active = _version(expected) if expected else client.profile(kind).active
    _echo_active(client.activate(kind, version, expected_active=active), as_json)


@profile.command()
def rollback(kind: str, as_json: AsJson = False) -> None:
    """Go back to what was active before."""
    _echo_active(Client().rollback(kind), as_json)


def _version(name: str) -> str | None:
    return None if name == "none" else name


def _echo_active(moved: Profile, as_json: bool) -> None:
    echo_result(moved, as_json, f"Active: {moved.active or 'the bare profile'}.")


def policy_commands(which: PolicyName) -> typer.Typer:
    app = typer.Typer(help=f"Show and change a kind's {which} policy.", no_args_is_help=True)

    def echo_policy(found: Policy, as_json: bool) -> None:
        echo_json(found if as_json else found.policy)

    @app.command()
    def show(kind: str, as_json: AsJson = False) -> None:
        """Show the policy."""
        echo_policy(Client().policy(kind, which), as_json)

    @app.command("set", help="Replace the whole policy." if which == "sampling" else "Change the keys that are given.")
    def set_policy(kind: str, settings: Settings, as_json: AsJson = False) -> None:
        echo_policy(Client().set_policy(kind, which, **_nested(settings)), as_json)

    @app.command()
    def reset(kind: str, as_json: AsJson = False) -> None:
        """Go back to the defaults."""
        echo_policy(Client().reset_policy(kind, which), as_json)

    @app.command()
    def history(kind: str, as_json: AsJson = False) -> None:
        """Show who changed what, newest first."""
        entries = Client().policy(kind, which).history
        echo_table(entries, as_json, "AT BY CHANGES", ((e.at, e.by, inline(e.details["changes"])) for e in entries))

    return app


def _nested(settings: list[str]) -> dict[str, Any]:
    policy: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        group, _, name = key.rpartition(".")
        if not equals or not isinstance(target := policy.setdefault(group, {}) if group else policy, dict):
            raise typer.BadParameter(f"{setting!r} is not KEY=VALUE, or its key is given twice")
        try:
            target[name] = json_value(text)
        except ValueError:
            target[name] = text
    return policy
