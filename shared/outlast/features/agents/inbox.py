"""Messages and controls for a named agent."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from outlast.engine import runs
from outlast.engine.change import LockedChange, NoSuchRun
from outlast.engine.core import Engine
from outlast.engine.database import Session
from outlast.engine.keyring import Erased
from outlast.engine.workflow import Hook, Json, NewerFormat
from outlast.features.agents import directory
from outlast.features.agents.directory import SQL, Address, lift_pauses, state_of, tell
from outlast.features.agents.state import MAX_HELD
from outlast.wire import Key

EVENT_OF_CONTROL = {
    "pause": "paused",
    "resume": "resumed",
    "reset_memory": "memory_reset",
    "clear_transcript": "transcript_cleared",
    "reset_workspace": "workspace_reset",
    "set_heartbeat": "heartbeat_set",
}
_COLUMN_OF_CONTROL = {"pause": "pause_reason", "resume": "pause_reason", "set_heartbeat": "heartbeat"}


class InboxFull(Exception):
    pass


@dataclass
class Inbox:
    """The first thing that is sent to it makes the agent."""

    engine: Engine
    address: Address
    key: Key
    timing: Json | None  # of its profile's heartbeat
    tenant_declared: bool
    admit: Callable[[Session], None]

    def send(self, id: str, urgency: str, task: Json) -> None:
        """A repeated message id changes nothing."""
        steered: list[str] = []

        def receive(locked: LockedChange, payload: bytes, keep: list[Hook]) -> bool:
            session, agent = locked.session, locked.run.id
            if session.one(SQL["read_message"], run_id=agent, id=id):
                return True
            self.admit(session)
            if len(state_of(locked).held) >= MAX_HELD:
                tell(locked, "message_refused", id=id, by=self.key.id)
                return False
            session.all(SQL["insert_message"], run_id=agent, id=id, payload=payload)
            locked.call(keep)
            state = tell(locked, "message_received", id=id, urgency=urgency, by=self.key.id)
            op = None if state.paused else state.op
            if urgency == "steer" and op and op.message not in (None, id) and not op.asker:
                steered.append(f"{agent}:{op.name}")
            return True

        taken = self._change(task, receive)
        if not taken:
            raise InboxFull
        for op in steered[:1]:  # it stays held until the op reports that a request carried it
            with suppress(NoSuchRun, NewerFormat, runs.TooManyPosted):
                runs.post(self.engine, op, "steered", id, {"by": self.key.id}, {"input": task["input"]})

    def control(self, op: str, id: str | None, text: object, **data: object) -> None:
        """`text` is the reason for a pause, or a custom heartbeat."""

        def apply(locked: LockedChange, payload: bytes, keep: list[Hook]) -> bool:
            session, agent = locked.session, locked.run.id
            if id and not session.one(SQL["insert_message"], run_id=agent, id=f"control {id}", payload=None):
                return True
            if not locked.run.decided or locked.events:  # it has just been made
                self.admit(session)
            if column := _COLUMN_OF_CONTROL.get(op):
                session.all(SQL[f"set_{column}"], run_id=agent, payload=payload if text else None)
                locked.call(keep)
            if op == "resume":
                lift_pauses(session, agent, self.key)
            tell(locked, EVENT_OF_CONTROL[op], by=self.key.id, **data)
            return True

        self._change(text, apply)

    def _change(self, text: object, edit: Callable[[LockedChange, bytes, list[Hook]], bool]) -> bool:
        engine = self.engine
        while True:
            agent = directory.find(engine, self.address)
            id = agent.id if agent else runs.new_id("agent")
            key = None if agent else engine.codec.keyring.create(id)
            with suppress(NoSuchRun, Erased):  # it was made or erased meanwhile
                offered = engine.offer(id, text)

                def apply(locked: LockedChange, offered: tuple[bytes, list[Hook]] = offered) -> bool:
                    return edit(locked, *offered)

                if agent:
                    return engine.change(id, apply)
                return directory.create(
                    engine, id, self.address, key, self.timing, tenant_declared=self.tenant_declared, then=apply
                )
