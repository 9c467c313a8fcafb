"""`outlast run` and `outlast runs`."""

from itertools import islice
from typing import Annotated, Any

import typer

from outlast.cli.approvals import ask_about
from outlast.cli.groups import group
from outlast.cli.output import AsJson, inline, json_object, say, say_json, say_one, say_table
from outlast.client import Client
from outlast.wire import Event, Run, Status

EXIT_NOT_COMPLETED, EXIT_SUSPENDED = 1, 3

app = group("List, inspect and cancel runs.")


def run(
    kind: str,
    input: str,
    context: Annotated[str | None, typer.Option(help="A JSON object for the agent's deps factory.")] = None,
    tenant: str | None = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Deny tools that write.")] = False,
    as_json: AsJson = False,
) -> None:
    """Start a run, follow it, and ask at each approval."""
    client = Client()
    settings: dict[str, Any] = {
        "context": context and json_object(context),
        "tenant": tenant,
        "read_only": read_only or None,
    }
    run = client.start(kind, input, **settings)
    say(f"Started {run.run_id}", err=True)
    seen = 0
    while True:
        run = client.get(run.run_id)  # before the events, so that none that led to this state goes unsaid
        for event in client.events(run.run_id, after=seen, wait=0 if run.ended_at or run.approvals else 20):
            seen = event.sequence
            if progress := _progress(event):
                say(f"  {progress}", err=True)
        if run.ended_at:
            break
        if run.approvals and not ask_about(client, run.approvals[0]):
            say("The run is waiting. Decide with `outlast approvals`.", err=True)
            break
    say_one(run, as_json, _result(run))
    if run.status != "completed":
        raise typer.Exit(EXIT_NOT_COMPLETED if run.ended_at else EXIT_SUSPENDED)


def _progress(event: Event) -> str | None:
    fields = event.model_extra or {}
    match event.type:
        case "tool_completed":
            return f"{fields['tool'] or 'unknown tool'}: {fields['outcome']}"
        case "turn_failed":
            return f"the model call failed: {fields['failure']['message']}"
        case "wait_expired":
            return "an approval's deadline passed"
        case "task_abandoned":
            return f"a {fields['task']} step was given up after its worker was lost"
    return None


def _result(run: Run) -> str:
    if run.status == "completed":
        return run.output if isinstance(run.output, str) else inline(run.output)
    why = run.failure.message if run.failure else run.stop
    return f"Run {run.run_id} is {run.status}" + (f": {why}" if why else ".")


@app.command("list")
def list_runs(
    kind: str | None = None,
    status: Status | None = None,
    tenant: str | None = None,
    limit: Annotated[int, typer.Option(min=1)] = 20,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    say_table(
        islice(Client().runs(kind=kind, status=status, tenant=tenant), limit),
        as_json,
        "RUN KIND TENANT STATUS STOP TOKENS STARTED",
        lambda r: (
            r.run_id,
            r.kind,
            r.tenant,
            r.status,
            r.stop,
            r.usage.input_tokens + r.usage.output_tokens,
            r.created_at,
        ),
    )


@app.command()
def show(run_id: str, as_json: AsJson = False) -> None:
    """Show a run's result, or what it waits for."""
    run = Client().get(run_id)
    waiting = [f"Waiting on {a.signal}: {a.tool} {inline(a.arguments)}" for a in run.approvals]
    say_one(run, as_json, "\n".join([_result(run), *waiting]))


@app.command()
def events(run_id: str, as_json: AsJson = False) -> None:
    """Show a run's history."""
    say_table(
        Client().events(run_id),
        as_json,
        "# AT TYPE DETAILS",
        lambda e: (e.sequence, e.at, e.type, inline(e.model_extra)),
    )


@app.command()
def messages(run_id: str, as_json: AsJson = False) -> None:
    """Show a run's conversation."""
    messages = Client().messages(run_id)
    if as_json:
        say_json(messages)
        return
    for part in (part for message in messages for part in message["parts"]):
        body = part.get("content", part.get("args"))
        label = " ".join(filter(None, (part["part_kind"], part.get("tool_name"))))
        say(f"[{label}] {body if isinstance(body, str) else inline(body)}")


@app.command()
def cancel(run_id: str, as_json: AsJson = False) -> None:
    """Cancel a run."""
    run = Client().cancel(run_id)
    say_one(run, as_json, f"Run {run.run_id} is {run.status}.")
