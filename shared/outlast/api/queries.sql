-- name: find_key
SELECT id, name, role, tenant, created_at, revoked_at FROM outlast.api_keys
WHERE digest = %(digest)s AND revoked_at IS NULL

-- name: put_key
-- Putting the same key again changes nothing, so a revoked one stays revoked.
INSERT INTO outlast.api_keys AS old (id, digest, name, role, tenant)
VALUES (%(id)s, %(digest)s, %(name)s, %(role)s, %(tenant)s)
ON CONFLICT (id) DO UPDATE SET digest = excluded.digest, revoked_at = NULL WHERE old.digest <> excluded.digest
RETURNING id

-- name: get_key
SELECT id, name, role, tenant, created_at, revoked_at FROM outlast.api_keys
WHERE id = %(id)s AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)

-- name: list_keys
SELECT id, name, role, tenant, created_at, revoked_at FROM outlast.api_keys
WHERE (%(tenant)s::text IS NULL OR tenant = %(tenant)s) AND id > %(after)s
ORDER BY id LIMIT %(limit)s

-- name: revoke_key
UPDATE outlast.api_keys SET revoked_at = outlast.now()
WHERE id = %(id)s AND revoked_at IS NULL AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)
RETURNING tenant
