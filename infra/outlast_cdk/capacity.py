"""Concurrency that fits the database's connections."""

from dataclasses import dataclass

DEFAULT_CONCURRENCY = 100
LEAST, MOST = 2, 1000  # what an event source mapping takes


@dataclass(frozen=True)
class Concurrency:
    workflow: int
    activity: int  # for each of the two queues


def fit(connections: int, wanted: int | None) -> Concurrency:
    """A third of the connections is left for the api. A step holds two: one for its work and one for its lease."""
    workflow = min(max(LEAST, connections // 20), 50)
    most = min((connections * 2 // 3 - workflow - 2) // 4, MOST)  # the sweeper and a deploy hold one each
    activity = min(most, DEFAULT_CONCURRENCY) if wanted is None else wanted
    if not LEAST <= activity <= most:
        raise ValueError(
            f"concurrency={activity} does not fit: it must be at least {LEAST}, and {connections} database connections"
            f" allow at most {most}. Raise `max_acu` or `max_connections`, or use `rds_proxy`."
        )
    return Concurrency(workflow, activity)
