-- 10,000 rows in each table that grows, an hour apart. Nearly all have the value `common` in a column that can be filtered
-- by. The five that have `rare` are in the middle, so that a scan from either end is long in reaching them.
SET session_replication_role = replica;  -- no triggers
SET search_path = outlast;
ALTER INDEX ledger_by_time SET (pages_per_range = 1);  -- to scale
REINDEX INDEX ledger_by_time;

CREATE TEMP TABLE seed AS
SELECT n, 'run_' || n AS run, 'agent_' || n AS agent, 'memory_' || n AS memory, 'erasure_' || n AS erasure,
       CASE WHEN rare THEN 'rare' ELSE 'common' END AS word, rare, sha256(n::text::bytea) AS hash,
       now() - (10000 - n) * interval '1 hour' AS past, now() + n * interval '1 hour' AS future,
       CASE WHEN n <= 1000 THEN 'agent_4000:s' || n END AS op  -- one agent has lived long
FROM generate_series(1, 10000) AS n, LATERAL (SELECT n BETWEEN 5000 AND 5004 AS rare) AS r;

INSERT INTO runs (id, workflow, kind, purpose, tenant, thread_id, thread_position, version, request_key, source,
                  status, created_at, ended_at, failure, stop)
SELECT run, 'loop', word, CASE WHEN n IN (5002, 5003) THEN 'refine' ELSE 'agent' END, CASE WHEN n % 10 <> 9 THEN word END,
       CASE WHEN n <= 1000 THEN 'long' ELSE run END, 2 * n, 2, hash, CASE WHEN n % 2 = 1 THEN 'run_' || n - 1 END,
       status, past, CASE WHEN status <> 'running' THEN past END, CASE WHEN status = 'failed' THEN word END, word
FROM seed, LATERAL (
    SELECT CASE WHEN n % 100 = 0 THEN 'running' WHEN n % 5 = 1 THEN 'failed' ELSE 'completed' END AS status
) AS s;
INSERT INTO runs (id, workflow, kind, purpose, tenant, thread_id, version, status, state)
SELECT agent, 'agent', word, 'agent', word, agent, 2, 'suspended', '{}' FROM seed;
INSERT INTO runs (id, workflow, kind, purpose, tenant, thread_id, version, parent, retained, status, created_at, ended_at)
SELECT op, 'loop', 'old', 'agent', 'old', 'agent_4000', 2, 'agent_4000', n > 998, 'completed', past, past
FROM seed WHERE op IS NOT NULL;

INSERT INTO events SELECT past, 1, 2, run, 'run_started', '{}'::json FROM seed
UNION ALL SELECT past, n, 2, 'agent_4000', 'message_received', json_build_object('id', n) FROM seed WHERE op IS NOT NULL;
INSERT INTO tasks (run_id, name, type, queue, version, input, attempt, max_attempts, due_at, sweep_at, holder, lease_until)
SELECT run, 'task', 'turn', 'model', 2, '{"forecast": {"model": "common", "input": 1, "output": 1}}', 1, 5,
       CASE WHEN rare THEN past ELSE future END, CASE WHEN rare THEN past ELSE future END,
       CASE WHEN rare THEN 'lost' END, CASE WHEN rare THEN past END FROM seed;
INSERT INTO previews SELECT run, 'task', '{0, 0, 0}', past, '' FROM seed;
INSERT INTO waits SELECT run, 'task', word, word, 1, future, CASE WHEN n % 5 <> 0 THEN 1 END FROM seed;
INSERT INTO evidence SELECT run || ':draw', 'run_' || (n | 1) FROM seed WHERE n % 2 = 0
UNION ALL SELECT run || ':score', 'run_' || (n | 1) FROM seed WHERE n % 2 = 0;
INSERT INTO tags SELECT id, 'a:' || kind, number, tenant FROM runs WHERE workflow = 'loop';
INSERT INTO cache_hits SELECT run, run FROM seed;
INSERT INTO data_keys SELECT run, '', 'common' FROM seed;

INSERT INTO ledger (at, input_tokens, output_tokens, attempt, number, run_id, task, tenant, mesh, kind, model, status)
SELECT past, 1, 1, 1, 0, run, 'task', word, word, word, word, CASE WHEN n % 500 = 0 THEN 'reserved' ELSE 'ok' END FROM seed;
INSERT INTO spending SELECT word, 'hour', past, 1, 1 FROM seed;
INSERT INTO answers SELECT hash, run, NULL, '', past, future FROM seed;

INSERT INTO audit (by, action, tenant, details)
SELECT 'key', word, word, json_build_object('kind', CASE WHEN n % 50 = 0 THEN word END) FROM seed;
INSERT INTO erasures (id, tenant, run_id, agent, by, erased_at) SELECT erasure, word, 'gone_' || n, hash, 'key', past FROM seed;
INSERT INTO prefixes SELECT 'gone_' || n, NULL, erasure, future FROM seed;

INSERT INTO agents (run_id, tenant, kind, name, is_schedule, status, next_wake_at, profile_version)
SELECT agent, word, word, n, n % 1000 = 2, CASE WHEN rare THEN 'paused' ELSE 'idle' END, future, word FROM seed;
INSERT INTO inbox SELECT CASE WHEN op IS NULL THEN agent ELSE 'agent_4000' END, n, coalesce(op, run), CASE WHEN rare THEN run END FROM seed;
INSERT INTO passages SELECT CASE WHEN op IS NULL THEN agent ELSE 'agent_4000' END, n, n - 10, coalesce(op, run), '' FROM seed;
INSERT INTO memories SELECT memory, word, 'agent:' || word || '/' || n FROM seed;
INSERT INTO memory_edits SELECT run, 'edit', '{}' FROM seed;
INSERT INTO episodes SELECT memory, 1, run, NULL, past, n % 5 <> 0, '' FROM seed;

-- A row or two of the rest, so that the statements that look for them go on.
INSERT INTO firings VALUES ('firing', now(), 'common', 'sweeper', '{}', '{agent_4000:s1}');
INSERT INTO kinds VALUES ('common');
INSERT INTO overlays (kind, version, author, digest, payload) VALUES ('common', 1, 'refine:run_5000', '', '');
INSERT INTO limits VALUES ('', 1000, 1000, 1000);
INSERT INTO budgets VALUES ('', 'day', 1000), ('', 'run', 1000);
INSERT INTO mesh_budgets VALUES ('common', 'day', 1000);
