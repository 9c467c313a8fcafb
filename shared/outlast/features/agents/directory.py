"""Find named agents, and give them events. An agent is a run that never ends, with a row to list it by."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from outlast.engine import runs
from outlast.engine.change import LockedChange
from outlast.engine.core import Engine
from outlast.engine.database import Row, Session, load_queries
from outlast.engine.keyring import Erased
from outlast.engine.rows import Run
from outlast.engine.waking import Wake
from outlast.engine.workflow import FORMAT_VERSION, Json
from outlast.features.agents.state import AGENT, STATE, State
from outlast.wire import Key

T = TypeVar("T")

SQL = load_queries("outlast.features.agents")
WOKEN_AT_ONCE = 500  # the sweeper wakes the rest


class MeshPaused(Exception):
    """By someone above the key that would resume its agent."""


@dataclass(frozen=True)
class Address:
    tenant: str | None
    kind: str
    name: str
    is_schedule: bool = False

    @property
    def key(self) -> bytes:
        return hashlib.sha256(json.dumps([AGENT, *vars(self).values()]).encode()).digest()

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"


@dataclass(frozen=True)
class Agent:
    run: Run
    name: str
    pause_reason: bytes | None
    heartbeat: bytes | None  # a custom one

    @classmethod
    def of(cls, row: Row) -> "Agent":
        return cls(Run.of(row), row["name"], row["pause_reason"], row["heartbeat"])

    @property
    def id(self) -> str:
        return self.run.id

    @property
    def address(self) -> str:
        return f"{self.run.kind}/{self.name}"

    @property
    def op_id(self) -> str | None:
        return f"{self.id}:{self.state.op.name}" if self.state.op else None

    def holder_of(self, part: str) -> str | None:
        """The op that holds this part of what the agent keeps."""
        return f"{self.id}:{self.state.kept[part]}" if part in self.state.kept else None

    @cached_property
    def state(self) -> State:
        return STATE.validate_python(self.run.state)


def find(engine: Engine, address: Address) -> Agent | None:
    row = engine.database.one(SQL["find_agent"], key=address.key, run_id=None)
    return Agent.of(row) if row else None


def get(engine: Engine, id: str) -> Agent:
    if not (row := engine.database.one(SQL["find_agent"], key=None, run_id=id)):
        raise Erased(id)
    return Agent.of(row)


def create(
    engine: Engine,
    id: str,
    address: Address,
    key: Row | None,
    timing: Json | None,
    *,
    tenant_declared: bool,
    then: Callable[[LockedChange], T],
) -> T:
    """In one commit with whatever it is made for. Raises `NoSuchRun` if another has just taken the address."""

    def insert(session: Session) -> None:
        if runs.insert(session, id, runs.NewRun(AGENT, address.kind, address.tenant, thread_id=id), key, address.key):
            session.all(SQL["insert_agent"], run_id=id, **vars(address))

    def begin(locked: LockedChange) -> T:
        if not locked.run.sequence:
            tell(locked, "run_started", timing=timing, tenant_declared=tenant_declared, is_schedule=address.is_schedule)
        return then(locked)

    return engine.change(id, begin, before=insert)


def tell(locked: LockedChange, type: str, **data: object) -> State:
    """It is decided on at once, so that whoever sent it reads what it did."""
    locked.append(type, data | {"time": locked.now.timestamp()})
    return state_of(locked)


def unpark(engine: Engine, by: str, *, tenant: str | None = None, kinds: list[str] | None = None) -> None:
    """Let those that a budget has parked try again."""
    rows = engine.database.all(SQL["unpark"], tenant=tenant, kinds=kinds, by=by, version=FORMAT_VERSION)
    engine.waker.wake(Wake(**row) for row in rows[:WOKEN_AT_ONCE])


def lift_pauses(session: Session, agent_id: str, key: Key) -> None:
    """Those of its mesh, for this agent alone. A tenant's operator may lift only that tenant's own."""
    pauses = session.all(SQL["pauses"], run_id=agent_id)
    if key.tenant and not all(key.role == "operator" and pause["by_tenant"] for pause in pauses):
        raise MeshPaused
    if pauses:
        session.all(SQL["resume_past"], run_id=agent_id, number=max(pause["number"] for pause in pauses))


def state_of(locked: LockedChange) -> State:
    locked.decide()
    return STATE.validate_python(locked.run.state)
