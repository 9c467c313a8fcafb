-- The tables are explained in engine/migrations/0004_tenants.sql.

-- name: audit
SELECT outlast.audit(%(entry)s)

-- name: audit_entries
SELECT * FROM outlast.audit
WHERE (%(tenant)s::text IS NULL OR tenant = %(tenant)s) AND (%(action)s::text IS NULL OR action = %(action)s)
  AND (%(after)s = 0 OR id < %(after)s)
ORDER BY id DESC LIMIT %(limit)s

-- name: admit
SELECT * FROM outlast.admit(%(tenant)s)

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
        WHERE tenant = own.tenant AND ended_at < outlast.now() - own.retention_days * interval '24 hours'
        ORDER BY ended_at LIMIT %(limit)s
    ) AS old WHERE own.retention_days IS NOT NULL
    UNION ALL
    SELECT old.id FROM outlast.limits rest, LATERAL (
        SELECT id FROM outlast.runs r
        WHERE ended_at < outlast.now() - rest.retention_days * interval '24 hours'
          AND NOT EXISTS (SELECT FROM outlast.limits WHERE tenant = r.tenant AND retention_days IS NOT NULL)
        ORDER BY ended_at LIMIT %(limit)s
    ) AS old WHERE rest.tenant = '' AND rest.retention_days IS NOT NULL
    LIMIT %(limit)s
), NULL) AS deleted

-- name: find_erasure
SELECT e.*, erased_at IS NOT NULL AND NOT EXISTS (SELECT FROM outlast.prefixes WHERE erasure_id = e.id) AS swept
FROM outlast.erasures e
WHERE id = %(id)s OR run_id = %(run_id)s OR (tenant = %(tenant)s AND erased_at IS NULL AND run_id IS NULL)

-- name: begin_erasure
INSERT INTO outlast.erasures (id, tenant, run_id, by) VALUES (%(id)s, %(tenant)s, %(run_id)s, %(by)s)
ON CONFLICT DO NOTHING RETURNING id

-- name: lock_with_copies
WITH RECURSIVE family AS (
    SELECT %(run_id)s::text COLLATE "C" AS id UNION SELECT r.id FROM outlast.runs r JOIN family ON r.source = family.id
)
SELECT id FROM outlast.runs WHERE id = ANY (ARRAY(SELECT id FROM family)) ORDER BY id FOR UPDATE

-- name: delete_runs
SELECT outlast.delete_runs(%(ids)s, %(id)s)

-- name: finish_erasure
UPDATE outlast.erasures SET erased_at = outlast.now(), copies = %(copies)s WHERE id = %(id)s

-- name: lock_starts
SELECT outlast.lock_starts(%(tenant)s)

-- name: delete_api_keys
WITH gone AS (DELETE FROM outlast.api_keys WHERE tenant = %(tenant)s RETURNING id)
UPDATE outlast.erasures SET api_keys = (SELECT count(*) FROM gone) WHERE id = %(id)s

-- name: take_tenant_to_erase
SELECT id, tenant FROM outlast.erasures
WHERE erased_at IS NULL AND run_id IS NULL AND (%(id)s::text IS NULL OR id = %(id)s)
ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED

-- name: delete_runs_of_a_tenant
-- Those that have not ended come first.
SELECT outlast.delete_runs(ARRAY(
    SELECT id FROM outlast.runs WHERE tenant = %(tenant)s ORDER BY ended_at DESC LIMIT %(limit)s
), %(id)s) AS deleted

-- name: lock_spending
SELECT outlast.lock_spending(%(tenant)s)

-- name: unname_ledger
WITH unnamed AS (
    UPDATE outlast.ledger SET tenant = NULL
    WHERE id = ANY (ARRAY(SELECT id FROM outlast.ledger WHERE tenant = %(tenant)s LIMIT %(limit)s)) RETURNING id
)
SELECT count(*) FROM unnamed

-- name: forget_tenant
WITH spending AS (DELETE FROM outlast.spending WHERE tenant = %(tenant)s),
     budgets AS (DELETE FROM outlast.budgets WHERE tenant = %(tenant)s),
     limits AS (DELETE FROM outlast.limits WHERE tenant = %(tenant)s)
DELETE FROM outlast.start_rates WHERE tenant = %(tenant)s

-- name: prefixes_to_sweep
SELECT owner, quiet_at <= outlast.now() AS quiet FROM outlast.prefixes
WHERE sweep_at <= outlast.now() ORDER BY sweep_at LIMIT %(limit)s

-- name: prefix_swept
WITH counted AS (
    UPDATE outlast.erasures SET blobs = blobs + %(blobs)s
    WHERE %(blobs)s > 0 AND id = (SELECT erasure_id FROM outlast.prefixes WHERE owner = %(owner)s)
), again AS (
    UPDATE outlast.prefixes SET sweep_at = quiet_at WHERE owner = %(owner)s AND NOT %(quiet)s
)
DELETE FROM outlast.prefixes WHERE owner = %(owner)s AND %(quiet)s
