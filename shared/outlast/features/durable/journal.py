"""What a function, or one call of a tool, has recorded and has open."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from outlast.engine import runs
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.durable import DurableFacts
from outlast.loop.state import State
from outlast.loop.step import Step


@dataclass(frozen=True)
class Note:
    """A record to write, and the event that holds it."""

    record: Json
    type: str = "step_completed"
    data: Json = field(default_factory=dict)
    payload: Json = field(default_factory=dict)


class Journal:
    def __init__(self, step: Step) -> None:
        self.step, self.run = step, step.claim.run
        self.where: Json = {"position": step.position} if step.is_call else {}
        self.owner = str(self.where.get("position", ""))
        self.records = dict(step.transcript.journals.get(self.owner, {}))
        self.order = {id: place for place, id in enumerate(self.records)}
        self.has_grown = False
        self.is_ours = True
        self.unsaved: list[Outcome] = []  # since the task stopped being ours
        self._unclaimed = defaultdict[str, set[str]](set)
        for id, record in self.records.items():
            if "as" in record:
                self._unclaimed[record["as"]].add(id)

    @property
    def state(self) -> State:
        state: State = self.step.engine.workflows[self.run.workflow].load(self.run.state or {})
        return state

    @property
    def facts(self) -> DurableFacts:
        return DurableFacts.of(self.state.facts)

    def claim(self, id: str, known_as: str | None) -> None:
        self._unclaimed[known_as or ""].discard(id)

    def has_unclaimed(self, known_as: str | None) -> bool:
        return bool(known_as and self._unclaimed[known_as])

    def write(self, id: str, name: str, known_as: str | None, note: Note) -> bool:
        record = note.record | ({"as": known_as} if known_as else {})
        payload = {"name": name, "journals": {self.owner: {id: record}}} | note.payload
        if not self.save(Outcome(note.type, {"step": id, **self.where, **note.data}, payload)):
            return False
        self.records[id], self.order[id], self.has_grown = record, len(self.order), True
        return True

    def save(self, outcome: Outcome) -> bool:
        claim = self.step.claim
        assert claim.invocation
        if run := self.is_ours and claim.invocation.checkpoint(self.run, claim.task, [outcome]):
            self.run = run
        else:
            self.is_ours = False
            self.unsaved += [replace(outcome, lasting=True)] if outcome.type == "step_completed" else []
        return self.is_ours

    def refresh(self) -> None:
        run = runs.find(self.step.engine, self.run.id)
        self.run, self.is_ours = run or self.run, self.is_ours and bool(run and not run.ended_at)
