-- The tables are explained in schema/migrations/0004_tenants.sql.

-- name: audit_entries
SELECT * FROM outlast.audit
WHERE (%(tenant)s::text IS NULL OR tenant = %(tenant)s) AND (%(action)s::text IS NULL OR action = %(action)s)
  AND (%(after)s = 0 OR id < %(after)s)
ORDER BY id DESC LIMIT %(limit)s

-- name: admit
SELECT * FROM outlast.admit(%(tenant)s, %(adding)s)

-- name: limits
SELECT nullif(tenant, '') AS tenant, open_runs, starts_per_minute, retention_days FROM outlast.limits l
WHERE (%(tenant)s::text IS NULL OR tenant IN (%(tenant)s, ''))
  AND coalesce(open_runs, starts_per_minute, retention_days) IS NOT NULL
ORDER BY l.tenant OFFSET %(after)s LIMIT %(limit)s

-- name: lock_limits
INSERT INTO outlast.limits AS old (tenant) VALUES (coalesce(%(tenant)s, ''))
ON CONFLICT (tenant) DO UPDATE SET tenant = old.tenant
RETURNING nullif(tenant, '') AS tenant, open_runs, starts_per_minute, retention_days

-- name: set_limits
WITH afresh AS (DELETE FROM outlast.start_rates WHERE tenant = %(tenant)s OR %(tenant)s::text IS NULL)
UPDATE outlast.limits
SET open_runs = %(open_runs)s, starts_per_minute = %(starts_per_minute)s, retention_days = %(retention_days)s
WHERE tenant = coalesce(%(tenant)s, '')

-- name: delete_old_runs
SELECT outlast.delete_runs(ARRAY(
    SELECT old.id FROM outlast.limits own, LATERAL (
        SELECT id FROM outlast.runs
        WHERE tenant = own.tenant AND NOT retained AND ended_at < outlast.now() - own.retention_days * interval '24 hours'
        ORDER BY ended_at LIMIT %(limit)s
    ) AS old WHERE own.retention_days IS NOT NULL
    UNION ALL
    SELECT old.id FROM outlast.limits rest, LATERAL (
        SELECT id FROM outlast.runs r
        WHERE NOT retained AND ended_at < outlast.now() - rest.retention_days * interval '24 hours'
          AND NOT EXISTS (SELECT FROM outlast.limits WHERE tenant = r.tenant AND retention_days IS NOT NULL)
        ORDER BY ended_at LIMIT %(limit)s
    ) AS old WHERE rest.tenant = '' AND rest.retention_days IS NOT NULL
    LIMIT %(limit)s
), NULL) AS deleted

-- name: find_erasure
SELECT e.*, erased_at IS NOT NULL AND NOT EXISTS (SELECT FROM outlast.prefixes WHERE erasure_id = e.id) AS swept
FROM outlast.erasures e
WHERE id = %(id)s OR run_id = %(run_id)s OR agent = %(agent)s
   OR (tenant = %(tenant)s AND erased_at IS NULL AND run_id IS NULL)
ORDER BY id DESC LIMIT 1

-- name: begin_erasure
INSERT INTO outlast.erasures (id, tenant, run_id, agent, by) VALUES (%(id)s, %(tenant)s, %(run_id)s, %(agent)s, %(by)s)
ON CONFLICT DO NOTHING RETURNING id

-- name: lock_with_copies
-- A copy of a child counts too.
WITH RECURSIVE family AS (
    SELECT %(run_id)s::text COLLATE "C" AS id
    UNION SELECT r.id FROM family JOIN outlast.runs r ON r.source >= family.id AND r.source < family.id || ';'
)
SELECT id FROM outlast.runs WHERE id = ANY (ARRAY(SELECT id FROM family)) ORDER BY id FOR UPDATE

-- name: delete_runs
SELECT outlast.delete_runs(%(ids)s, %(id)s)

-- name: note_copies
UPDATE outlast.erasures SET copies = %(copies)s WHERE id = %(id)s

-- name: finish_erasure
UPDATE outlast.erasures SET erased_at = outlast.now() WHERE id = %(id)s

-- name: lock_starts
SELECT outlast.lock_starts(%(tenant)s)

-- name: delete_api_keys
WITH gone AS (DELETE FROM outlast.api_keys WHERE tenant = %(tenant)s RETURNING id)
UPDATE outlast.erasures SET api_keys_deleted = (SELECT count(*) FROM gone) WHERE id = %(id)s

-- name: take_erasure
SELECT id, tenant, run_id FROM outlast.erasures WHERE erased_at IS NULL AND (%(id)s::text IS NULL OR id = %(id)s)
ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED

-- name: delete_children
SELECT outlast.delete_runs(ARRAY(
    SELECT id FROM outlast.runs WHERE id > %(run_id)s || ':' AND id < %(run_id)s || ';' ORDER BY id LIMIT %(limit)s
), %(id)s) AS deleted

-- name: delete_runs_of_a_tenant
-- Those that have not ended come first.
SELECT outlast.delete_runs(ARRAY(
    SELECT id FROM outlast.runs WHERE tenant = %(tenant)s AND ended_at IS NULL
    UNION ALL SELECT id FROM outlast.runs WHERE tenant = %(tenant)s AND ended_at IS NOT NULL LIMIT %(limit)s
), %(id)s) AS deleted

-- name: forget_tenant
WITH limits AS (DELETE FROM outlast.limits WHERE tenant = %(tenant)s)
DELETE FROM outlast.start_rates WHERE tenant = %(tenant)s

-- name: prefixes_to_sweep
SELECT place, but, quiet_at, quiet_at <= outlast.now() AS quiet FROM outlast.prefixes
WHERE sweep_at <= outlast.now() ORDER BY sweep_at LIMIT %(limit)s

-- name: prefix_swept
-- One that was discarded anew meanwhile is left for the next sweep.
WITH swept AS (
    SELECT place, erasure_id FROM outlast.prefixes
    WHERE place = %(place)s AND quiet_at = %(quiet_at)s AND but IS NOT DISTINCT FROM %(but)s FOR UPDATE
), counted AS (
    UPDATE outlast.erasures SET blobs_deleted = blobs_deleted + %(blobs)s
    WHERE %(blobs)s > 0 AND id = (SELECT erasure_id FROM swept)
), again AS (
    UPDATE outlast.prefixes SET sweep_at = quiet_at WHERE place = (SELECT place FROM swept) AND NOT %(quiet)s
)
DELETE FROM outlast.prefixes WHERE place = (SELECT place FROM swept) AND %(quiet)s
