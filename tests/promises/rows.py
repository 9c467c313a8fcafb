"""Read and edit what is stored, as another release would."""

import json

LATER = {"later": {"kept": [1]}}  # a field that a later release has added


def state_of(sql, run_id):
    return sql("SELECT state FROM outlast.runs WHERE id = %s", run_id)[0][0]


def part_of(value, path):
    for key in filter(None, path.split(".")):
        value = value[int(key) if isinstance(value, list) else key]
    return value


def add_later_fields(sql, run_id, *paths):
    """To these parts of the run's state, such as `calls.0`. The empty path is the state itself."""
    state = state_of(sql, run_id)
    for path in paths:
        part_of(state, path).update(LATER)
    sql("UPDATE outlast.runs SET state = %s WHERE id = %s", json.dumps(state), run_id)


def lacking_later_fields(sql, run_id, *paths):
    state = state_of(sql, run_id)
    return [path for path in paths if part_of(state, path).get("later") != LATER["later"]]


def everything(sql):
    """All that a function which leaves a run alone must not change. A sweep changes only when the next is due."""
    return [
        sql("SELECT row_to_json(r) FROM outlast.runs r ORDER BY id"),
        sql("SELECT run_id, sequence FROM outlast.events ORDER BY 1, 2"),
        sql("SELECT run_id, name, attempt, holder, due_at FROM outlast.tasks ORDER BY 1, 2"),
        sql("SELECT run_id, id FROM outlast.inbox ORDER BY 1, 2"),
    ]


def spent_attempts(sql):
    return sql("SELECT run_id, type FROM outlast.events WHERE data->'attempt' IS NOT NULL OR type = 'task_abandoned'")
