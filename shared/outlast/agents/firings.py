"""A firing starts a consolidation pass for each of the agents that most need one."""

from datetime import datetime, timedelta

from outlast.agents.directory import SQL, state_of, tell
from outlast.engine.change import LockedChange
from outlast.engine.core import Engine
from outlast.engine.runs import new_id
from outlast.engine.sql import to_json
from outlast.logs import log_error
from outlast.loop.manifest import Manifest


def start_pass(engine: Engine, agent: str, by: str) -> tuple[str, bool]:
    """The run of the agent's pass, and whether this call started it."""

    def start(locked: LockedChange) -> tuple[str, bool]:
        was_passing = (state := state_of(locked)).passing
        state = state if was_passing else tell(locked, "pass_requested", by=by)
        return f"{agent}:p{state.passes}", not was_passing

    return engine.change(agent, start)


def fire(engine: Engine, manifest: Manifest, by: str, tenant: str | None = None) -> str:
    """Returns the id of its report."""
    limit = manifest.consolidation.max_passes
    [found] = engine.database.all(SQL["agents_to_consolidate"], kinds=_scheduled(manifest), tenant=tenant, limit=limit)
    chosen, passes = found.pop("chosen"), []
    counts = found | {"waiting": found["due"] - len(chosen), "started": 0, "failed": 0}
    for agent in chosen:
        try:
            run_id, started = start_pass(engine, agent, by)
        except Exception as error:
            log_error("could not start a pass", error, run_id=agent)
            counts["failed"] += 1
            continue
        counts["started" if started else "running"] += 1
        passes += [run_id] * started
    id = new_id("firing")
    engine.database.all(SQL["insert_firing"], id=id, tenant=tenant, by=by, counts=to_json(counts), passes=passes)
    return id


def next_firing(engine: Engine, manifest: Manifest) -> tuple[datetime, datetime] | None:
    """When one is due, and the time now."""
    if not _scheduled(manifest):
        return None
    [row] = engine.database.all(SQL["last_firing"])
    return row["at"] + timedelta(seconds=manifest.consolidation.every) if row["at"] else row["now"], row["now"]


def fire_if_due(engine: Engine, manifest: Manifest) -> None:
    if (times := next_firing(engine, manifest)) and times[0] <= times[1]:
        fire(engine, manifest, "sweeper")


def _scheduled(manifest: Manifest) -> list[str]:
    return [name for name, kind in manifest.kinds.items() if kind.episodes and kind.episodes.trigger == "schedule"]
