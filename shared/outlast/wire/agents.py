"""Replies about named agents, schedules, memory and workspaces."""

from datetime import datetime
from typing import Any, Literal, TypeAlias

from pydantic import Field

from outlast.wire import Approval, Failure, Page, Snapshot, Status
from outlast.wire import Waiting as RunWaiting
from outlast.wire.model import Model

AgentStatus: TypeAlias = Literal["running", "waiting_approval", "idle", "paused", "parked"]
Urgency: TypeAlias = Literal["queue", "steer", "interrupt"]
Control: TypeAlias = Literal["pause", "resume", "reset_memory", "clear_transcript", "reset_workspace", "set_heartbeat"]


class AgentSummary(Model):
    agent_id: str = Field(description="`<kind>/<name>`.")
    incarnation: str = Field(description="New each time the agent is made. It is the `thread_id` of its runs.")
    version: int = Field(description="Rises with each change.")
    kind: str
    tenant: str | None
    mesh: str | None
    profile_version: str | None = Field(description="Of the overlay that its last op ran under.")
    status: AgentStatus
    run_id: str | None = Field(description="Of the op in flight.")
    held: int = Field(description="Messages that wait their turn.")
    segments: int
    tokens_used: int
    last_active_at: datetime
    next_wake_at: datetime | None
    wake_reason: Literal["tick", "followup", "budget"] | None


class AgentError(Failure):
    at: datetime
    run_id: str | None
    message_id: str | None


class Agent(AgentSummary):
    last_answer: Any
    last_error: AgentError | None = Field(description="Until a later op goes well.")
    approvals: list[Approval]
    deferred: list[Approval]
    waiting: RunWaiting | None = Field(None, description="Why it is parked, or its op is getting no further.")
    pause_reason: str | None
    heartbeat: Literal["profile", "off"] | dict[str, Any]
    flow_labels: list[str]
    notes: str | None
    memory: dict[str, list[str]] = Field(description="Entries by block.")
    workspace: Snapshot | None
    workspace_run_id: str | None = Field(description="The run to read the workspace's files from.")


class Receipt(Model):
    agent_id: str
    id: str
    run_id: str | None = Field(description="Of the op that took the message. Null while it is held.")


class Waiting(Receipt):
    input: Any


class Schedule(Model):
    name: str
    kind: str
    tenant: str | None
    thread_id: str | None = Field(description="Of its ticks. Null until the sweeper has set it up.")
    run_id: str | None = Field(description="Of the tick in flight.")
    next_tick_at: datetime | None


class Memory(Model):
    scope: str
    tenant: str | None
    blocks: dict[str, list[str]]


class Episode(Model):
    run_id: str
    at: datetime
    stop: str | None
    text: str
    consolidated: bool


class Pass(Model):
    run_id: str
    agent_id: str
    status: Status
    stop: str | None


class Consolidation(Model):
    """One firing. Each agent that is `listed` is `idle`, `running` a pass, `unreadable` or `due`."""

    id: str
    at: datetime
    by: str
    tenant: str | None
    listed: int
    idle: int
    running: int
    unreadable: int
    due: int
    started: int
    waiting: int = Field(description="Due, but past `max_passes`.")
    failed: int = Field(description="To start.")
    passes: list[Pass]


class File(Model):
    path: str
    size: int


class FileContent(File):
    base64: str


class AgentPage(Page):
    agents: list[AgentSummary]


class InboxPage(Page):
    inbox: list[Waiting]


class SchedulePage(Page):
    schedules: list[Schedule]


class EpisodePage(Page):
    episodes: list[Episode]


class ConsolidationPage(Page):
    consolidations: list[Consolidation]


class FilePage(Page):
    files: list[File]
