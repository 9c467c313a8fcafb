"""The plan activity. A planner reads its last `progress` and its children, and either starts a wave or ends the job.

Progress is stored whole with each wave, so nothing is replayed, and a deploy can change a planner under a job.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from outlast.engine import history, runs
from outlast.engine.codec import CorruptHistory
from outlast.engine.core import Engine
from outlast.engine.keyring import Erased
from outlast.engine.rows import Run
from outlast.engine.worker import Claim, Outcome
from outlast.engine.workflow import Json
from outlast.features.jobs import JobFacts
from outlast.features.spend.ledger import SQL
from outlast.loop.feature import facts_for, load_named
from outlast.loop.limits import Limits
from outlast.loop.state import STATE, start_of
from outlast.loop.step import failure
from outlast.loop.stored import HELPER, LoopFacts, facts_in
from outlast.loop.worker import WorkerContext

WIDEST_WAVE = 16


@dataclass
class Job:
    worker: WorkerContext
    claim: Claim
    started: Json  # the data of its first event
    task: Json
    progress: Json
    shared: Json = field(default_factory=dict)  # the part of their tasks that this wave's children have in common
    _children: Json = field(default_factory=dict)
    _tasks: Json = field(default_factory=dict)

    @property
    def engine(self) -> Engine:
        return self.worker.engine

    @property
    def run(self) -> Run:
        return self.claim.run

    def start(
        self, letter: str, facts: Json, limits: Limits, task: Json | None = None, labels: Iterable[str] = ()
    ) -> str:
        """Add a child to the next wave. Returns its name."""
        counts, state = self.progress.setdefault("children", {}), STATE.validate_python(self.run.state)
        counts[letter] = counts.get(letter, 0) + 1
        name = f"{letter}{counts[letter]}"
        facts = facts_for(HELPER, state.facts) | LoopFacts(budgets_above=state.budgets) | facts
        self._children[name] = start_of(limits, facts, labels, tenant_declared=self.started["tenant_declared"])
        self._tasks[name] = task
        return name

    def child(self, name: str) -> Run:
        if not (run := runs.find(self.engine, f"{self.run.id}:{name}")):
            raise Erased(self.run.id)
        return run

    def result_of(self, name: str) -> Json:
        return history.result_of(self.engine, self.child(name))

    def spent(self, *names: str) -> Json:
        """By the ledger: of these children's trees, or with none of the whole job."""
        tops = [f"{self.run.id}:{name}" for name in names] or [self.run.id]
        [row] = self.engine.database.all(SQL["spent_in_trees"], tops=tops)
        return {"cost_usd_micros": row.pop("cost_usd_micros"), "usage": row}

    @property
    def tokens(self) -> int:
        usage = self.spent()["usage"]
        return int(usage["input_tokens"] + usage["output_tokens"])

    def wave(self) -> Outcome | None:
        """None if no child has been added."""
        return self.next_wave() if self._children else None

    def next_wave(self) -> Outcome:
        payload = {"progress": self.progress, "shared": self.shared, "tasks": self._tasks}
        return Outcome("planned", {"children": self._children}, payload)


def ended(report: Json, stop: str = "completed", status: str = "completed") -> Outcome:
    return Outcome("job_ended", {"status": status, "stop": stop}, {"output": report})


def failed(code: str, cause: BaseException | str) -> Outcome:
    return failure("job_ended", code, cause, status="failed", stop="failed")


def plan(worker: WorkerContext, claim: Claim) -> list[Outcome]:
    run, facts = claim.run, JobFacts.of(facts_in(claim.run.state))
    try:
        started, task = history.event_at(worker.engine, run.id, 1)
        progress = history.event_at(worker.engine, run.id, facts.plan)[1]["progress"] if facts.plan else {}
        return [load_named("planners")[facts.job or ""](Job(worker, claim, started.data, task, progress))]
    except CorruptHistory as error:
        return [failed("corrupt_history", error)]
    except Erased:  # if it is the job itself, nothing will be recorded
        return [failed("source_not_found", "A source has been erased, or has passed its retention.")]
