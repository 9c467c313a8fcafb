"""The retry of a named agent's op is its next op."""

from collections.abc import Sequence

from outlast.api.admission import admit
from outlast.api.hooks import ApiHooks
from outlast.api.problems import Problem
from outlast.api.resolver import request
from outlast.engine import history, runs
from outlast.engine.change import LockedChange
from outlast.engine.rows import Run
from outlast.engine.workflow import Json
from outlast.features.agents import AgentFacts
from outlast.features.agents.directory import SQL, state_of, tell
from outlast.loop.limits import Limits
from outlast.loop.stored import facts_in


class OpsApi(ApiHooks):
    def retry(self, source: Run, limits: Limits) -> Run | None:
        if not (source.parent and (op := AgentFacts.of(facts_in(source.state)).op)):
            return None
        engine, name = request.engine, source.id.rpartition(":")[2]

        def start(locked: LockedChange) -> str:
            state, following = state_of(locked), f"{locked.run.id}:s{int(name[1:]) + 1}"
            if any(_resumed_by(source.parent, e.data) == source.id for e in history.read(engine, following, 0, 1)):
                return following
            if state.op or state.paused or state.kept.get("transcript") != name:
                advice = "If it is parked or paused, `resume` it. Otherwise send it a message."
                advice = "Start another tick." if state.is_schedule else advice
                raise Problem(
                    409, "thread_taken", f"The agent is {state.status}, and cannot go on from this op. {advice}"
                )
            admit(source.tenant, 1, locked.session)
            again = {"cause": op["cause"], "message": op["message"], "resumes": limits.stored()}
            return f"{locked.run.id}:s{tell(locked, 'retry_requested', by=request.key.id, **again).ops}"

        return runs.find(engine, engine.change(source.parent, start))

    def senders(self, run: Run) -> Sequence[str]:
        """Of the message that an op works on, and of a retry."""
        if not ((op := AgentFacts.of(facts_in(run.state)).op) and op["message"]):
            return ()
        rows = request.engine.database.all(SQL["senders"], run_id=run.parent, id=op["message"], now=run.created_at)
        return [row["by"] for row in rows]

    def summary(self, run: Run) -> Json:
        return {"retry_of": source} if (source := _resumed_by(run.parent, run.state)) else {}


def _resumed_by(agent_id: str | None, start: Json | None) -> str | None:
    facts = AgentFacts.of(facts_in(start))
    return facts.holder_of("transcript", agent_id) if facts.op and "resumes" in facts.op else None
