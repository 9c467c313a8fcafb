-- What each tenant may start, how long its runs are kept, their erasure, and who did what. All ids and counts.

CREATE TABLE outlast.audit (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at      timestamptz NOT NULL DEFAULT outlast.now(),
    by      text NOT NULL,
    action  text NOT NULL,
    tenant  text,
    details json NOT NULL
);
CREATE INDEX audit_of_a_tenant ON outlast.audit (tenant, id) WHERE tenant IS NOT NULL;

CREATE FUNCTION outlast.audit(entry json) RETURNS void LANGUAGE sql AS $$
    INSERT INTO outlast.audit (by, action, tenant, details)
    VALUES (entry->>'by', entry->>'action', entry->>'tenant', entry->'details')
$$;

CREATE TABLE outlast.limits (
    tenant            text PRIMARY KEY,  -- '' fills in what a tenant's own row leaves NULL
    open_runs         integer,
    starts_per_minute integer,
    retention_days    integer
);
CREATE INDEX runs_of_a_tenant_by_end ON outlast.runs (tenant, ended_at) WHERE tenant IS NOT NULL;
CREATE INDEX runs_by_end ON outlast.runs (ended_at) WHERE ended_at IS NOT NULL;

-- A leaky bucket that holds a minute's starts.
CREATE TABLE outlast.start_rates (
    tenant   text PRIMARY KEY,
    empty_at timestamptz NOT NULL
);

-- The tombstone of a run or of a tenant, and the report.
CREATE TABLE outlast.erasures (
    id            text COLLATE "C" PRIMARY KEY,
    tenant        text,
    run_id        text COLLATE "C",             -- NULL for a whole tenant
    by            text NOT NULL,
    requested_at  timestamptz NOT NULL DEFAULT outlast.now(),
    erased_at     timestamptz,
    runs          integer NOT NULL DEFAULT 0,
    events        bigint NOT NULL DEFAULT 0,
    cache_entries bigint NOT NULL DEFAULT 0,
    blobs         bigint NOT NULL DEFAULT 0,
    api_keys      integer NOT NULL DEFAULT 0,
    copies        text[] NOT NULL DEFAULT '{}'  -- the runs that began from its conversation, and were left
);
CREATE UNIQUE INDEX one_erasure_per_run ON outlast.erasures (run_id);
CREATE UNIQUE INDEX tenants_being_erased ON outlast.erasures (tenant) WHERE erased_at IS NULL AND run_id IS NULL;

-- The prefix of a deleted run. It is swept at once, and again when no worker can be left to write there.
CREATE TABLE outlast.prefixes (
    owner      text COLLATE "C" PRIMARY KEY,
    erasure_id text COLLATE "C",  -- NULL when it was only too old
    sweep_at   timestamptz NOT NULL DEFAULT outlast.now(),
    quiet_at   timestamptz NOT NULL
);
CREATE INDEX prefixes_to_sweep ON outlast.prefixes (sweep_at);
CREATE INDEX prefixes_of_an_erasure ON outlast.prefixes (erasure_id);

CREATE FUNCTION outlast.lock_starts(who text) RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock(hashtextextended('outlast.starts ' || who, 0)) $$;

-- Why the run that this transaction has inserted may not start. No row if it may.
CREATE FUNCTION outlast.admit(who text) RETURNS TABLE (reason text, most integer, seconds integer)
LANGUAGE plpgsql AS $$
DECLARE
    allowed record;
    empty timestamptz;
    minute CONSTANT interval := '1 minute';
BEGIN
    PERFORM outlast.lock_starts(who);
    IF EXISTS (SELECT FROM outlast.erasures WHERE tenant = who AND erased_at IS NULL AND run_id IS NULL) THEN
        RETURN QUERY SELECT 'erasing', 0, 60;
        RETURN;
    END IF;
    SELECT coalesce(own.open_runs, rest.open_runs) AS open_runs,
           coalesce(own.starts_per_minute, rest.starts_per_minute) AS rate INTO allowed
    FROM (SELECT) AS one
    LEFT JOIN outlast.limits own ON own.tenant = who LEFT JOIN outlast.limits rest ON rest.tenant = '';
    IF allowed.open_runs IS NOT NULL AND EXISTS (
        SELECT FROM outlast.runs WHERE tenant = who AND ended_at IS NULL OFFSET allowed.open_runs
    ) THEN
        RETURN QUERY SELECT 'open_runs', allowed.open_runs, 5;
    ELSIF allowed.rate IS NOT NULL THEN
        INSERT INTO outlast.start_rates AS old VALUES (who, outlast.now() + minute / allowed.rate)
        ON CONFLICT (tenant) DO UPDATE SET empty_at = greatest(old.empty_at, outlast.now()) + minute / allowed.rate
        RETURNING empty_at INTO empty;
        IF empty > outlast.now() + minute + minute / allowed.rate / 2 THEN  -- the half absorbs rounding
            RETURN QUERY SELECT 'starts_per_minute', allowed.rate,
                                ceil(extract(epoch FROM empty - outlast.now() - minute))::int;
        END IF;
    END IF;
END $$;

-- Delete runs with their keys. A worker that holds one of their tasks finds it gone, and so cannot commit.
CREATE FUNCTION outlast.delete_runs(ids text[], erasure text) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    run record;
    deleted integer := 0;
BEGIN
    FOR run IN SELECT id, source, sequence, ended_at FROM outlast.runs WHERE id = ANY (ids) ORDER BY id FOR UPDATE LOOP
        UPDATE outlast.erasures SET runs = runs + 1, events = events + run.sequence, cache_entries = cache_entries + (
            SELECT count(payload) FROM outlast.answers WHERE run_id = run.id
        ) WHERE id = erasure;
        -- So that a copy of a copy is still found from the original.
        UPDATE outlast.runs SET source = (SELECT source FROM outlast.runs WHERE id = run.id) WHERE source = run.id;
        DELETE FROM outlast.runs WHERE id = run.id;
        DELETE FROM outlast.data_keys WHERE owner = run.id;
        -- A Lambda lives 15 minutes at most.
        INSERT INTO outlast.prefixes (owner, erasure_id, quiet_at)
        VALUES (run.id, erasure, coalesce(run.ended_at, outlast.now()) + interval '20 minutes');
        deleted := deleted + 1;
    END LOOP;
    RETURN deleted;
END $$;
