"""What the HTTP API replies with. Readers ignore fields that they do not know."""

from datetime import datetime
from typing import Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from pydantic_core import to_json

T = TypeVar("T")

Role: TypeAlias = Literal["reader", "caller", "approver", "operator"]
Status: TypeAlias = Literal["running", "suspended", "completed", "stopped", "failed", "cancelled"]


class Approval(BaseModel):
    run_id: str
    signal: str
    tool: str
    arguments: dict[str, Any]
    deadline: datetime
    href: str = Field(description="The path to post the decision to.")


class Usage(BaseModel):
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0


class Failure(BaseModel):
    code: str
    message: str


class RunSummary(BaseModel):
    run_id: str
    thread_id: str
    trace_id: str = Field(description="Of its OpenTelemetry trace.")
    kind: str
    tenant: str | None
    status: Status
    stop: str | None = Field(description="Why it ended. More reasons may be added.")
    usage: Usage
    cost_usd_micros: int | None = Field(description="Null while no call has had a known price.")
    rounds: int
    resets: int = Field(description="Of its context.")
    tool_calls: int
    stalled: bool = Field(description="Its next step cannot be decided. It is retried hourly.")
    created_at: datetime
    ended_at: datetime | None


class Run(RunSummary):
    output: Any
    failure: Failure | None
    approvals: list[Approval]
    deferred: list[Approval] = Field(description="The calls that await a client's result.")

    def raise_for_status(self) -> None:
        """Raises `RunNotCompleted` unless the run completed."""
        if self.status != "completed":
            raise RunNotCompleted(self)

    def output_or_raise(self, output_type: type[T]) -> T:
        self.raise_for_status()
        return TypeAdapter(output_type).validate_json(to_json(self.output))


class RunNotCompleted(Exception):
    def __init__(self, run: Run) -> None:
        why = run.failure.message if run.failure else run.stop
        super().__init__(f"Run {run.run_id} is {run.status}" + (f": {why}" if why else "."))
        self.run = run


class Event(BaseModel):
    model_config = ConfigDict(extra="allow")

    run_id: str
    thread_id: str
    sequence: int
    type: str
    at: datetime
    cursor: str = Field(description="To go on from just after this item.")


class RunState(BaseModel):
    version: Literal[1] = 1
    thread_id: str
    messages: list[dict[str, Any]]
    input_ids: list[str] = Field([], description="Of the steers in it.")


class Key(BaseModel):
    id: str
    name: str
    role: Role
    tenant: str | None
    created_at: datetime
    revoked_at: datetime | None


class NewKey(Key):
    key: str = Field(description="Shown once. Only its hash is stored.", repr=False)


class Decided(BaseModel):
    run_id: str
    signal: str
    decision: str


class Steered(BaseModel):
    run_id: str
    input_id: str


class Page(BaseModel):
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page. Null on the last.")


class RunPage(Page):
    runs: list[RunSummary]


class ApprovalPage(Page):
    approvals: list[Approval]


class MessagePage(Page):
    messages: list[dict[str, Any]]


class KeyPage(Page):
    keys: list[Key]


class EventPage(BaseModel):
    events: list[Event]
    status: Status


class EventsLink(BaseModel):
    href: str
    expires_at: datetime


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class ProblemDetails(BaseModel):
    """RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
