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

-- name: agents_to_consolidate
WITH listed AS (
    SELECT a.run_id, last_pass_at, pending_since, CASE
        WHEN stalled_at IS NOT NULL THEN 'unreadable' WHEN passing THEN 'running'
        WHEN pending_since IS NULL OR a.status = 'paused' THEN 'idle'
        -- After a pass that got nowhere, the same episodes are tried once a day.
        WHEN last_pass_at >= greatest(newest, outlast.now() - interval '1 day') AND EXISTS (
            SELECT FROM outlast.runs pass WHERE pass.id = r.id || ':p' || (r.state->>'passes')
              AND (pass.stop = 'invalid_reply' OR (pass.state->'facts'->>'facts_refused')::int > 0)
        ) THEN 'idle' ELSE 'due' END AS standing
    FROM outlast.agents a JOIN outlast.runs r ON r.id = a.run_id
    LEFT JOIN (
        SELECT coalesce(tenant, '') AS tenant, scope, min(at) AS pending_since, max(at) AS newest
        FROM outlast.episodes JOIN outlast.memories m ON m.id = memory_id WHERE NOT consolidated GROUP BY 1, 2
    ) AS m ON (m.tenant, scope) = (coalesce(a.tenant, ''), outlast.scope_of(a))
    WHERE NOT is_schedule AND a.kind = ANY (%(kinds)s) AND (%(tenant)s::text IS NULL OR a.tenant = %(tenant)s)
)
SELECT count(*) AS listed, count(*) FILTER (WHERE standing = 'idle') AS idle,
       count(*) FILTER (WHERE standing = 'running') AS running, count(*) FILTER (WHERE standing = 'due') AS due,
       count(*) FILTER (WHERE standing = 'unreadable') AS unreadable,
       ARRAY(SELECT run_id FROM listed WHERE standing = 'due'
             ORDER BY last_pass_at NULLS FIRST, pending_since, run_id LIMIT %(limit)s) AS chosen
FROM listed

-- name: insert_firing
WITH old AS (DELETE FROM outlast.firings WHERE at < outlast.now() - interval '30 days')
INSERT INTO outlast.firings (id, tenant, by, counts, passes)
VALUES (%(id)s, %(tenant)s, %(by)s, %(counts)s, %(passes)s) ON CONFLICT DO NOTHING

-- name: last_firing
SELECT max(at) AS at, outlast.now() FROM outlast.firings WHERE by = 'sweeper'

-- name: firings
SELECT f.*, ARRAY(
    SELECT json_build_object('run_id', r.id, 'agent_id', a.kind || '/' || name, 'status', r.status, 'stop', stop)
    FROM unnest(passes) WITH ORDINALITY AS p (id, position)
    JOIN outlast.runs r ON r.id = p.id JOIN outlast.agents a ON a.run_id = parent ORDER BY position
) AS rows FROM outlast.firings f
WHERE (%(tenant)s::text IS NULL OR tenant = %(tenant)s) AND (%(id)s::text IS NULL OR id = %(id)s)
ORDER BY at DESC, id DESC OFFSET %(after)s LIMIT %(limit)s
