-- The tables are explained in schema/migrations/0005_agents.sql.

-- name: find_memory
SELECT * FROM outlast.memories WHERE coalesce(tenant, '') = coalesce(%(tenant)s, '') AND scope = %(scope)s

-- name: insert_memory
INSERT INTO outlast.memories (id, tenant, scope) VALUES (%(id)s, %(tenant)s, %(scope)s)
ON CONFLICT DO NOTHING RETURNING id

-- name: lock_memory
SELECT * FROM outlast.memories WHERE id = %(id)s FOR UPDATE

-- name: find_edit
SELECT outcome FROM outlast.memory_edits WHERE run_id = %(run_id)s AND key = %(key)s

-- name: save_edit
WITH saved AS (UPDATE outlast.memories SET payload = %(payload)s, entries = %(entries)s WHERE id = %(id)s)
INSERT INTO outlast.memory_edits VALUES (%(run_id)s, %(key)s, %(outcome)s)

-- name: episodes
SELECT * FROM outlast.episodes WHERE memory_id = %(id)s AND NOT (%(pending)s AND consolidated)
ORDER BY number OFFSET %(after)s LIMIT %(limit)s

-- name: mark_consolidated
WITH marked AS (UPDATE outlast.episodes SET consolidated = true WHERE memory_id = %(id)s AND run_id = ANY (%(run_ids)s)),
     reported AS (UPDATE outlast.memories SET episodes_lost = 0 WHERE id = %(id)s)
SELECT episodes_lost FROM outlast.memories WHERE id = %(id)s

-- name: forget_memory
SELECT outlast.forget_memory(%(tenant)s, %(scope)s, %(id)s)
