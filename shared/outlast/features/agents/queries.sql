-- The tables are explained in schema/migrations/0005_agents.sql.

-- name: insert_agent
INSERT INTO outlast.agents (run_id, tenant, kind, name, is_schedule)
VALUES (%(run_id)s, %(tenant)s, %(kind)s, %(name)s, %(is_schedule)s)

-- name: find_agent
SELECT r.*, name, pause_reason, heartbeat FROM outlast.runs r JOIN outlast.agents ON run_id = id
WHERE request_key = %(key)s OR id = %(run_id)s

-- name: set_pause_reason
UPDATE outlast.agents SET pause_reason = %(payload)s WHERE run_id = %(run_id)s

-- name: set_heartbeat
UPDATE outlast.agents SET heartbeat = %(payload)s WHERE run_id = %(run_id)s

-- name: list_agents
SELECT r.*, name, pause_reason, heartbeat FROM outlast.agents a JOIN outlast.runs r ON id = run_id
WHERE NOT is_schedule AND run_id > %(after)s
  AND (%(tenant)s::text IS NULL OR a.tenant = %(tenant)s) AND (%(kinds)s::text[] IS NULL OR a.kind = ANY (%(kinds)s))
  AND (%(status)s::text IS NULL OR a.status = %(status)s)
  AND (%(profile_version)s::text IS NULL OR profile_version = %(profile_version)s)
ORDER BY run_id LIMIT %(limit)s

-- name: list_waking_agents
SELECT r.*, name, pause_reason, heartbeat, next_wake_at FROM outlast.agents a JOIN outlast.runs r ON id = run_id
WHERE NOT is_schedule AND next_wake_at < %(before)s AND (next_wake_at, run_id) > (%(after_time)s, %(after)s)
  AND (%(tenant)s::text IS NULL OR a.tenant = %(tenant)s) AND (%(kinds)s::text[] IS NULL OR a.kind = ANY (%(kinds)s))
  AND (%(status)s::text IS NULL OR a.status = %(status)s)
  AND (%(profile_version)s::text IS NULL OR profile_version = %(profile_version)s)
ORDER BY next_wake_at, run_id LIMIT %(limit)s

-- name: insert_message
INSERT INTO outlast.inbox (run_id, id, payload) VALUES (%(run_id)s, %(id)s, %(payload)s)
ON CONFLICT DO NOTHING RETURNING id

-- name: read_message
SELECT payload, op FROM outlast.inbox WHERE run_id = %(run_id)s AND id = %(id)s

-- name: schedules
SELECT * FROM outlast.agents WHERE is_schedule

-- name: agents_to_retime
SELECT stale.* FROM unnest(%(kinds)s::text[], %(timings)s::text[]) AS deployed (kind, timing), LATERAL (
    (SELECT run_id, kind FROM outlast.agents WHERE NOT is_schedule AND kind = deployed.kind AND profile_timing < timing
     ORDER BY profile_timing LIMIT %(limit)s)
    UNION ALL
    (SELECT run_id, kind FROM outlast.agents WHERE NOT is_schedule AND kind = deployed.kind AND profile_timing > timing
     ORDER BY profile_timing LIMIT %(limit)s)
) AS stale LIMIT %(limit)s

-- name: unpark
SELECT * FROM outlast.unpark(%(tenant)s, %(kinds)s, %(by)s, %(version)s::smallint)

-- name: pauses
SELECT p.* FROM outlast.agents a, outlast.pauses_of(a) p WHERE run_id = %(run_id)s

-- name: resume_past
UPDATE outlast.agents SET resumed_past = %(number)s WHERE run_id = %(run_id)s

-- name: senders
-- Of a message, and of each retry of it by `now`. An op follows its message closely, so this reads from the end.
WITH RECURSIVE back AS (
    (SELECT * FROM outlast.events WHERE run_id = %(run_id)s ORDER BY sequence DESC LIMIT 1)
    UNION ALL
    SELECT earlier.* FROM back, LATERAL (
        SELECT * FROM outlast.events WHERE run_id = back.run_id AND sequence = back.sequence - 1 OFFSET 0
    ) earlier WHERE back.type <> 'message_received' OR back.data->>'id' <> %(id)s
)
SELECT data->>'by' AS by FROM back
WHERE at <= %(now)s
  AND (type = 'message_received' AND data->>'id' = %(id)s OR type = 'retry_requested' AND data->>'message' = %(id)s)
