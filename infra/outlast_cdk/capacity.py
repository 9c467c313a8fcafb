"""Concurrency that fits the database's connections."""

from dataclasses import dataclass

DEFAULT_CONCURRENCY = 100
LEAST, MOST = 2, 1000  # what an event source mapping takes


@dataclass(frozen=True)
class Concurrency:
    workflow: int
    activity: int  # for each of the two queues


def fit(connections: int, wanted: int | None) -> Concurrency:
    """A third of the connections is left for the api. Every sandbox holds one."""
    workflow = min(max(LEAST, connections // 20), 50)
    most = min((connections * 2 // 3 - workflow - 2) // 2, MOST)  # the sweeper and a deploy hold one each
    activity = min(most, DEFAULT_CONCURRENCY) if wanted is None else wanted
    if not LEAST <= activity <= most:
        raise ValueError(
            f"concurrency={activity} does not fit: it must be at least {LEAST}, and {connections} database connections"
            f" allow at most {most}. Use `rds_proxy`; or raise `max_acu`, deploy, and reboot the writer so that its"
            " limit follows; or, for your own Postgres, raise `max_connections`."
        )
    return Concurrency(workflow, activity)
