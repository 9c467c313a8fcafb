-- name: find_key
SELECT id, name, role, tenant, groups, created_at, revoked_at FROM outlast.api_keys
WHERE digest = %(digest)s AND revoked_at IS NULL

-- name: put_key
-- Putting the same key again changes nothing, so a revoked one stays revoked.
INSERT INTO outlast.api_keys AS old (id, digest, name, role, tenant, groups)
VALUES (%(id)s, %(digest)s, %(name)s, %(role)s, %(tenant)s, %(groups)s)
ON CONFLICT (id) DO UPDATE SET digest = excluded.digest, revoked_at = NULL WHERE old.digest <> excluded.digest
RETURNING id

-- name: get_key
SELECT id, name, role, tenant, groups, created_at, revoked_at FROM outlast.api_keys
WHERE id = %(id)s AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)

-- name: list_keys
SELECT id, name, role, tenant, groups, created_at, revoked_at FROM outlast.api_keys
WHERE (%(tenant)s::text IS NULL OR tenant = %(tenant)s) AND id > %(after)s
ORDER BY id LIMIT %(limit)s

-- name: revoke_key
UPDATE outlast.api_keys SET revoked_at = outlast.now()
WHERE id = %(id)s AND revoked_at IS NULL AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
RETURNING tenant

-- name: round_began
SELECT sequence FROM outlast.events
WHERE run_id = %(run_id)s AND sequence < %(before)s AND (type = 'turn_completed' OR data->'resumed' IS NOT NULL)
ORDER BY sequence DESC LIMIT 1

-- name: steerers
SELECT DISTINCT data->>'by' AS by FROM outlast.events WHERE run_id = %(run_id)s AND type = 'steered'
