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
CREATE INDEX open_runs_of_a_tenant ON outlast.runs (tenant, workflow) WHERE tenant IS NOT NULL AND ended_at IS NULL;
CREATE INDEX old_runs ON outlast.runs (ended_at) WHERE ended_at IS NOT NULL AND NOT retained;
CREATE INDEX old_runs_of_a_tenant ON outlast.runs (tenant, ended_at)
WHERE tenant IS NOT NULL AND ended_at IS NOT NULL AND NOT retained;

-- A leaky bucket that holds a minute's starts.
CREATE TABLE outlast.start_rates (
    tenant   text PRIMARY KEY,
    empty_at timestamptz NOT NULL
);

-- The tombstone of a run, an agent or a tenant, and the report.
CREATE TABLE outlast.erasures (
    id           text COLLATE "C" PRIMARY KEY,
    tenant       text,
    run_id       text COLLATE "C",  -- NULL for a whole tenant
    agent        bytea,             -- a keyed digest of its address
    by           text NOT NULL,
    requested_at timestamptz NOT NULL DEFAULT outlast.now(),
    erased_at    timestamptz,
    copies       text[] NOT NULL DEFAULT '{}',  -- the runs that began from its conversation, and were left
    runs_deleted           bigint NOT NULL DEFAULT 0,
    events_scrubbed        bigint NOT NULL DEFAULT 0,
    stream_chunks_deleted  bigint NOT NULL DEFAULT 0,
    ledger_rows_deleted    bigint NOT NULL DEFAULT 0,
    entity_states_scrubbed bigint NOT NULL DEFAULT 0,
    episodes_erased        bigint NOT NULL DEFAULT 0,
    facts_erased           bigint NOT NULL DEFAULT 0,
    cache_entries_deleted  bigint NOT NULL DEFAULT 0,
    blobs_deleted          bigint NOT NULL DEFAULT 0,
    api_keys_deleted       bigint NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX one_erasure_per_run ON outlast.erasures (run_id);
CREATE INDEX erasures_of_an_agent ON outlast.erasures (agent) WHERE agent IS NOT NULL;
CREATE INDEX unfinished_erasures ON outlast.erasures (id) WHERE erased_at IS NULL;
CREATE UNIQUE INDEX tenants_being_erased ON outlast.erasures (tenant) WHERE erased_at IS NULL AND run_id IS NULL;

-- A place whose blobs are to go. It is swept at once, and again when no worker can be left to write there.
CREATE TABLE outlast.prefixes (
    place      text COLLATE "C" PRIMARY KEY,
    but        text,              -- the one blob that stays
    erasure_id text COLLATE "C",
    sweep_at   timestamptz NOT NULL DEFAULT outlast.now(),
    quiet_at   timestamptz NOT NULL DEFAULT outlast.now() + interval '20 minutes'  -- a Lambda lives 15 at most
);
CREATE INDEX prefixes_to_sweep ON outlast.prefixes (sweep_at);
CREATE INDEX prefixes_of_an_erasure ON outlast.prefixes (erasure_id);

-- `what` names a `place`, or one `within` its run's.
CREATE FUNCTION outlast.discard(what json) RETURNS void LANGUAGE sql AS $$
    INSERT INTO outlast.prefixes (place, but, erasure_id)
    VALUES (coalesce(what->>'place', (what->>'run_id') || ':' || (what->>'within')), what->>'but', what->>'erasure')
    ON CONFLICT (place) DO UPDATE SET (but, erasure_id, sweep_at, quiet_at)
        = (excluded.but, excluded.erasure_id, excluded.sweep_at, excluded.quiet_at)
$$;

CREATE FUNCTION outlast.lock_starts(who text) RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock(hashtextextended('outlast.starts ' || who, 0)) $$;

-- Why a run may not start. No row if it may. `adding` is 0 if this transaction has already inserted it.
CREATE FUNCTION outlast.admit(who text, adding int) RETURNS TABLE (reason text, most integer, seconds integer)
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
    IF allowed.open_runs IS NOT NULL AND allowed.open_runs < adding + (
        SELECT count(*) FROM outlast.runs WHERE tenant = who AND workflow = 'loop' AND ended_at IS NULL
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

-- Delete runs with their children and keys. A worker that holds one of their tasks finds it gone, and cannot commit.
-- An agent may have any number of ended ops, so those are left for later batches.
-- It locks more than one run. Should that deadlock, Postgres ends one side, which is tried again.
CREATE FUNCTION outlast.delete_runs(ids text[], erasure text) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    run outlast.runs;
    wanted text COLLATE "C";
    owner_id text;
    deleted integer := 0;
BEGIN
    FOR wanted IN SELECT unnest(ids) COLLATE "C" ORDER BY 1 LOOP
        SELECT * INTO run FROM outlast.runs WHERE id = wanted FOR UPDATE;
        CONTINUE WHEN NOT FOUND;
        owner_id := split_part(run.id, ':', 1);
        UPDATE outlast.erasures SET runs_deleted = runs_deleted + 1,
            entity_states_scrubbed = entity_states_scrubbed + (run.workflow = 'agent')::int,
            events_scrubbed = events_scrubbed + (SELECT count(*) FROM outlast.events WHERE run_id = run.id),
            stream_chunks_deleted = stream_chunks_deleted + (SELECT count(*) FROM outlast.previews WHERE run_id = run.id),
            cache_entries_deleted = cache_entries_deleted + (SELECT count(payload) FROM outlast.answers WHERE run_id = run.id)
        WHERE id = erasure;
        -- So that a copy of a copy is still found from the original.
        UPDATE outlast.runs SET source = coalesce(run.source, nullif(owner_id, run.id)) WHERE source = run.id;
        PERFORM outlast.withdraw_questions(run) WHERE erasure IS NOT NULL AND run.workflow <> 'delivery';
        DELETE FROM outlast.runs WHERE id = run.id;
        DELETE FROM outlast.data_keys WHERE owner = run.id;
        IF run.id = owner_id OR EXISTS (SELECT FROM outlast.runs WHERE id = owner_id) THEN
            PERFORM outlast.discard(json_build_object('place', run.id, 'erasure', erasure));
        END IF;
        -- An agent's own history ages with its ops.
        DELETE FROM outlast.events WHERE run_id = run.parent AND erasure IS NULL AND sequence < (
            SELECT sequence FROM outlast.events WHERE run_id = run.parent AND at >= run.created_at
            ORDER BY sequence LIMIT 1
        );
        deleted := deleted + 1 + outlast.delete_runs(ARRAY(
            SELECT id FROM outlast.runs
            WHERE id > run.id || ':' AND id < run.id || ';' AND (run.workflow <> 'agent' OR ended_at IS NULL)
            UNION ALL SELECT run_id FROM outlast.evidence WHERE source = run.id AND erasure IS NOT NULL
        ), erasure);
    END LOOP;
    RETURN deleted;
END $$;
