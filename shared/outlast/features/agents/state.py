"""A named agent's state. It holds no text: that is in the ops that `kept` points at."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import TypeAdapter

from outlast.engine.workflow import Extensible, Json

AGENT = "agent"  # the workflow's name
MAX_HELD = 256


@dataclass(frozen=True)
class Held(Extensible):
    id: str
    goes_first: bool = False
    asker: Json | None = None  # the run that waits for the reply, and its request
    put_back: bool = False  # by an op that could not work
    interrupted: bool = False  # since then, so its next op only puts it in the conversation


@dataclass(frozen=True)
class Op(Extensible):
    name: str
    cause: str  # `message`, `tick` or `followup`
    message: str | None = None
    asker: Json | None = None
    stage: Literal["running", "suspended", "episode", "pass_due", "pass"] = "running"
    reads: tuple[str, ...] = ()  # itself and the ops that it starts from, which retention must spare
    cleared: tuple[str, ...] = ()  # the parts of `kept` that a control has cleared since it began
    resumes: Json | None = None  # as in its `OpStart`
    interrupted: bool = False  # by a message
    unparked: bool = False  # a budget has changed since it began, or the agent was resumed


@dataclass(frozen=True)
class State(Extensible):
    now: float  # the latest time that an event has told it
    active_at: float
    tenant_declared: bool = False
    is_schedule: bool = False  # it only ticks, and keeps nothing
    paused: bool = False
    parked_until: float | None = None  # its last op could not work
    parked_for: str = "budget"  # or an `outage`
    parked_at: float | None = None  # the first time in a row
    labels: tuple[str, ...] = ()  # of its conversation
    held: tuple[Held, ...] = ()
    suspects_a_block: bool = False  # its last op failed in a way that may or may not be down to its message
    memory_was_reset: bool = False  # since an op last began afresh
    op: Op | None = None
    unfinished: Op | None = None  # the next op goes on with it
    ops: int = 0
    segments: int = 0
    tokens: int = 0
    # The ops whose histories hold its `transcript`, `memory`, `workspace`, `answer`, `error` and `booking`.
    kept: dict[str, str] = field(default_factory=dict)
    profile_version: str | None = None  # of the overlay that its last op read
    error: Json | None = None
    workspace: Json | None = None
    workspace_resets: int = 0
    profile_timing: Json | None = None
    heartbeat: Literal["profile", "off"] | Json = "profile"  # or a custom one's timing
    tick_at: float | None = None
    followup_at: float | None = None
    chain: int = 0  # follow-ups since a person's message
    chain_tokens: int = 0
    timer_at: float | None = None
    passes: int = 0
    passing: bool = False
    episodes_since_pass: int = 0

    @property
    def status(self) -> str:
        if self.paused:
            return "paused"
        if not self.op:
            return "parked" if self.parked_until else "idle"
        return "waiting_approval" if self.op.stage == "suspended" else "running"

    @property
    def next_wake(self) -> tuple[float, str] | None:
        """When, and why."""
        wakes = [(self.followup_at, "followup"), (self.tick_at, "tick")]
        due = [(at, why) for at, why in ([(self.parked_until, self.parked_for)] if self.parked_until else wakes) if at]
        return None if self.paused else min(due, default=None)


STATE = TypeAdapter(State)
