-- Old and new Lambdas overlap in a deploy. Format 1's workers leave a newer run alone, but its api folds the state of
-- any run that it is asked about, and its workflow function takes in any mail. Both would drop the fields that they do
-- not know. So the name that they call now refuses those things, and later formats call the function itself.
ALTER FUNCTION outlast.save_run RENAME TO save_change;

CREATE FUNCTION outlast.save_run(change json, digest_before bytea, digest_after bytea, payloads bytea[])
RETURNS TABLE (saved_at timestamptz, added text[], elsewhere json) LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (
        SELECT FROM outlast.runs WHERE id = change->>'id' AND version > 1
          AND (decided < (change->>'decided')::int OR coalesce(state::jsonb, 'null') <> (change->'state')::jsonb)
          -- A writer that read it earlier gets no row, as ever, and reads again.
          AND digest = digest_before AND decided = (change->>'decided_before')::int
    ) OR EXISTS (
        SELECT FROM outlast.tasks WHERE run_id = change->>'id' AND version > 1
          AND name IN (SELECT json_array_elements_text(change->'drop'))
    ) OR EXISTS (  -- nor would it ask who may decide a call
        SELECT FROM outlast.waits w JOIN outlast.events e ON (e.run_id, e.sequence) = (w.run_id, w.request)
        WHERE w.run_id = change->>'id' AND signal = change->'close'->>'signal' AND data->'restricted' IS NOT NULL
    ) THEN
        -- The class of error that format 1 takes for an outage: its api answers 503, and no attempt is spent.
        RAISE 'this run is in a newer format' USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;
    RETURN QUERY SELECT * FROM outlast.save_change(change, digest_before, digest_after, payloads);
    -- Asking a peer in a newer format is refused above, at the cost of an attempt. Its reply timeout still bounds it.
    IF FOUND THEN
        UPDATE outlast.tasks SET max_attempts = 1000 WHERE run_id = change->>'id' AND type = 'ask_peer';
    END IF;
END $$;
UPDATE outlast.tasks SET max_attempts = 1000 WHERE type = 'ask_peer';

-- A run's row is rewritten at every step. Postgres reclaims a page's dead rows only once its free space is under this
-- reserve, which holds the largest row that stays inline. With less, a long run could leave page after page behind.
ALTER TABLE outlast.runs SET (fillfactor = 75);

CREATE FUNCTION outlast.call_hook(function text, argument json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT outlast.%I($1)', function) USING argument;
END $$;

CREATE FUNCTION outlast.hasten(what json) RETURNS void LANGUAGE sql AS $$
    UPDATE outlast.tasks SET due_at = outlast.now(), sweep_at = outlast.now() + interval '30 seconds', sweeps = 0
    WHERE run_id = what->>'run_id' AND name = what->>'name' AND due_at > outlast.now()
$$;

-- Replace reservations with what was used, even those that were given up for lost. One with no status was never sent.
CREATE OR REPLACE FUNCTION outlast.settle(what json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    step outlast.ledger := json_populate_record(NULL::outlast.ledger, what);
    used outlast.ledger;
BEGIN
    -- Before the rows, as an erasure takes it.
    PERFORM outlast.lock_spending(tenant) FROM outlast.ledger
    WHERE (run_id, task, attempt) = (step.run_id, step.task, step.attempt) AND tenant IS NOT NULL LIMIT 1;
    FOR used IN SELECT * FROM json_populate_recordset(NULL::outlast.ledger, what->'requests') LOOP
        IF used.status IS NULL THEN
            DELETE FROM outlast.ledger
            WHERE (run_id, task, attempt, number) = (step.run_id, step.task, step.attempt, used.number);
        ELSE
            UPDATE outlast.ledger
            SET (status, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost, latency_ms) = (
                used.status, used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens,
                used.cost, used.latency_ms
            )
            WHERE (run_id, task, attempt, number) = (step.run_id, step.task, step.attempt, used.number);
        END IF;
    END LOOP;
END $$;

-- As before, but for a run that has been deleted.
CREATE OR REPLACE FUNCTION outlast.reserve(run text, task_name text, task_attempt int, request int, wanted json)
RETURNS TABLE (verdict text, reply_cap bigint, parked_until float8) LANGUAGE plpgsql AS $$
DECLARE
    need outlast.need := json_populate_record(NULL::outlast.need, wanted);
    owner record;
    room bigint;
    eventual bigint;
    output bigint := need.output;
BEGIN
    SELECT tenant INTO owner FROM outlast.open_reservations
    WHERE (run_id, task, attempt, number) = (run, task_name, task_attempt, request)
      AND model = need.model AND input_tokens >= need.input AND output_tokens >= need.output;
    IF FOUND THEN
        room := outlast.reply_room(run, owner.tenant, need, false);
        RETURN QUERY SELECT 'granted', CASE WHEN room IS NOT NULL THEN output END, NULL::float8;
        RETURN;
    END IF;

    SELECT tenant, kind INTO owner FROM outlast.runs WHERE id = run;
    IF NOT FOUND THEN  -- its erasure takes the tenant's lock before the row that is deleted below, and so must we
        SELECT tenant, kind INTO owner FROM outlast.ledger WHERE run_id = run LIMIT 1;
    END IF;
    PERFORM outlast.lock_spending(coalesce(owner.tenant, outlast.root_of(run)));
    IF need.mesh IS NOT NULL THEN PERFORM outlast.lock_spending('mesh ' || need.mesh); END IF;
    DELETE FROM outlast.ledger
    WHERE (run_id, task, attempt, number) = (run, task_name, task_attempt, request) AND status <> 'lost';
    IF NOT EXISTS (SELECT FROM outlast.tasks WHERE (run_id, name, attempt) = (run, task_name, task_attempt)) THEN
        RETURN QUERY SELECT 'fenced', NULL::bigint, NULL::float8;
        RETURN;
    END IF;
    room := outlast.reply_room(run, owner.tenant, need, false);
    IF room < output THEN
        eventual := outlast.reply_room(run, owner.tenant, need, true);
        IF need.flexible THEN output := greatest(1, least(output, eventual)); END IF;
        IF room < output THEN
            SELECT extract(epoch FROM ends_at) INTO parked_until FROM outlast.mesh_budgets_now
            WHERE mesh = need.mesh AND spent_tokens > 0;
            need.mesh := NULL;
            IF outlast.reply_room(run, owner.tenant, need, true) < output THEN parked_until := NULL; END IF;
            RETURN QUERY SELECT CASE WHEN eventual < output THEN 'refused' ELSE 'blocked' END, NULL::bigint, parked_until;
            RETURN;
        END IF;
    END IF;
    INSERT INTO outlast.ledger
        (run_id, task, attempt, number, tenant, mesh, kind, model, input_tokens, output_tokens, cost)
    VALUES (run, task_name, task_attempt, request, owner.tenant, need.mesh, owner.kind, need.model, need.input, output,
            ceil(need.input * need.input_rate + output * need.output_rate));
    RETURN QUERY SELECT 'granted', CASE WHEN room IS NOT NULL THEN output END, NULL::float8;
END $$;

-- A failed run's code, to find it by.
ALTER TABLE outlast.runs ADD failure text;
CREATE FUNCTION outlast.failure_of(run outlast.runs) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT coalesce((SELECT data->>'code' FROM outlast.events WHERE (run_id, sequence) = (run.id, run.result)), 'worker_lost')
$$;
UPDATE outlast.runs r SET failure = outlast.failure_of(r) WHERE status = 'failed';

CREATE FUNCTION outlast.note_failure() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outlast.runs r SET failure = outlast.failure_of(r) WHERE id = NEW.run_id AND status = 'failed';
    RETURN NULL;
END $$;
CREATE TRIGGER note_failure AFTER INSERT ON outlast.events
FOR EACH ROW WHEN (NEW.type = 'run_ended') EXECUTE FUNCTION outlast.note_failure();

CREATE INDEX runs_by_status ON outlast.runs (status, workflow, number) WHERE status <> 'completed';
CREATE INDEX runs_by_failure ON outlast.runs (failure, number) WHERE failure IS NOT NULL;
CREATE INDEX runs_of_a_kind ON outlast.runs (kind, workflow, number);

-- Tell agents that a budget has changed: those of a tenant or of some kinds, or all. An op in flight may be about to park one.
CREATE FUNCTION outlast.unpark(who text, kinds text[], by text, format smallint)
RETURNS TABLE (run_id text, name text, queue text, due_at timestamptz, now timestamptz) LANGUAGE sql AS $$
    INSERT INTO outlast.tasks (run_id, name, type, input, version, queue, max_attempts, due_at, sweep_at)
    SELECT id, 'mail:unparked:' || pg_current_xact_id(), 'mail',
           json_build_object('type', 'unparked', 'data', json_build_object('by', by)), format, 'workflow', 0,
           outlast.now(), outlast.now() + interval '30 seconds'
    FROM outlast.agents a JOIN outlast.runs r ON id = a.run_id
    WHERE a.status <> 'idle' AND (who IS NULL OR a.tenant = who) AND (kinds IS NULL OR a.kind = ANY (kinds))
      AND coalesce(state->'parked_until', state->'op') IS NOT NULL
    FOR KEY SHARE OF r SKIP LOCKED
    RETURNING run_id, name, queue, due_at, due_at
$$;

-- Format 1 did not note that a run sleeps until its follow-up, and only one that is known to sleep is woken by a steer.
UPDATE outlast.runs SET state = jsonb_set(state::jsonb, '{facts,timer}', '"asleep"')::json
WHERE id IN (SELECT run_id FROM outlast.tasks WHERE name = 'timer:followup_due');

-- Stops. Each is in force from its own commit, for every run below it, because each claim asks `stop_of`.
CREATE TABLE outlast.mesh_pauses (
    number    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    mesh      text NOT NULL,
    kinds     text[] NOT NULL,
    tenant    text,             -- NULL for all
    by_tenant boolean NOT NULL  -- its own operator's key
);

CREATE FUNCTION outlast.latest_pause() RETURNS bigint LANGUAGE sql STABLE
AS $$ SELECT coalesce(max(number), 0) FROM outlast.mesh_pauses $$;
-- A pause holds an agent that was made before it, until that is resumed.
ALTER TABLE outlast.agents ADD interrupted_op text, ADD resumed_past bigint NOT NULL DEFAULT outlast.latest_pause();

CREATE FUNCTION outlast.pauses_of(agent outlast.agents) RETURNS SETOF outlast.mesh_pauses LANGUAGE sql STABLE AS $$
    SELECT * FROM outlast.mesh_pauses
    WHERE agent.kind = ANY (kinds) AND (tenant IS NULL OR tenant = agent.tenant) AND number > agent.resumed_past
      AND NOT agent.is_schedule
$$;

CREATE FUNCTION outlast.interrupt_op(what json) RETURNS void LANGUAGE sql
AS $$ UPDATE outlast.agents SET interrupted_op = run_id || ':' || (what->>'op') WHERE run_id = what->>'run_id' $$;

-- `cancelled` if its tenant is being erased or a run above it has ended or is gone, `paused` with its agent's mesh,
-- `interrupted`, or else NULL.
CREATE FUNCTION outlast.stop_of(run text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    below text COLLATE "C" := run;
    above record;
    agent outlast.agents;
BEGIN
    IF EXISTS (
        SELECT FROM outlast.erasures
        WHERE erased_at IS NULL AND run_id IS NULL AND tenant = (SELECT tenant FROM outlast.runs WHERE id = run)
    ) THEN RETURN 'cancelled'; END IF;
    IF strpos(run, ':') = 0 THEN RETURN NULL; END IF;
    LOOP
        SELECT r.parent, p.workflow, p.id IS NULL OR p.ended_at IS NOT NULL AS has_ended INTO above
        FROM outlast.runs r LEFT JOIN outlast.runs p ON p.id = r.parent WHERE r.id = below;
        IF above.parent IS NULL THEN RETURN NULL; END IF;
        IF above.has_ended THEN RETURN 'cancelled'; END IF;
        EXIT WHEN above.workflow = 'agent';
        below := above.parent;
    END LOOP;
    SELECT * INTO agent FROM outlast.agents WHERE run_id = above.parent;
    RETURN CASE WHEN below ~ ':s[0-9]+$' AND EXISTS (SELECT FROM outlast.pauses_of(agent)) THEN 'paused'
                WHEN below = agent.interrupted_op THEN 'interrupted' END;
END $$;

CREATE OR REPLACE FUNCTION outlast.reserve_forecast() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF outlast.stop_of(NEW.run_id) IS NULL THEN
        PERFORM outlast.reserve(NEW.run_id, NEW.name, NEW.attempt, 0, NEW.input->'forecast');
    END IF;
    RETURN NULL;
END $$;

-- The attempts, by task, that workers held when the run ended. Each may still record that its call was made.
ALTER TABLE outlast.runs ADD cut_off jsonb;
CREATE FUNCTION outlast.note_cut_off() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    SELECT jsonb_object_agg(name, attempt) FILTER (WHERE holder IS NOT NULL) INTO NEW.cut_off
    FROM (SELECT * FROM outlast.tasks WHERE run_id = NEW.id AND queue = 'tool' ORDER BY name FOR UPDATE) AS task;
    RETURN NEW;
END $$;
CREATE TRIGGER note_cut_off BEFORE UPDATE ON outlast.runs
FOR EACH ROW WHEN (OLD.ended_at IS NULL AND NEW.ended_at IS NOT NULL) EXECUTE FUNCTION outlast.note_cut_off();

-- A blob that a request has brought is listed for sweeping before it is written, until a commit takes it.
CREATE FUNCTION outlast.keep_blob(what json) RETURNS void LANGUAGE sql
AS $$ DELETE FROM outlast.prefixes WHERE place = what->>'place' $$;

-- Tenants. A job holds a place for each child that it runs at once, and an agent with no op open one for what it holds.
ALTER TABLE outlast.runs ADD places integer NOT NULL DEFAULT 1;

CREATE FUNCTION outlast.places_taken(who text) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT (
        SELECT coalesce(sum(places), 0) FROM outlast.runs
        WHERE tenant = who AND workflow = 'loop' AND ended_at IS NULL AND purpose NOT IN ('draw', 'score')
    ) + (
        SELECT count(*) FROM outlast.agents a JOIN outlast.runs r ON id = run_id
        WHERE a.tenant = who AND a.status <> 'idle' AND coalesce(state->'held', state->'unfinished') IS NOT NULL
          AND (SELECT ended_at IS NULL FROM outlast.runs WHERE id = r.id || ':' || (r.state->'op'->>'name')) IS NOT TRUE
    )
$$;
CREATE INDEX busy_agents_of_a_tenant ON outlast.agents (tenant) WHERE status <> 'idle';

-- A start is let in if one more fits the minute. All its `starts` are then charged, so later ones wait for them.
CREATE FUNCTION outlast.admit(who text, adding int, starts int) RETURNS TABLE (reason text, most integer, seconds integer)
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
    IF allowed.open_runs IS NOT NULL AND allowed.open_runs < adding + outlast.places_taken(who) THEN
        RETURN QUERY SELECT 'open_runs', allowed.open_runs, 5;
    ELSIF allowed.rate IS NOT NULL THEN
        INSERT INTO outlast.start_rates AS old VALUES (who, outlast.now() + starts * minute / allowed.rate)
        ON CONFLICT (tenant) DO UPDATE SET empty_at = greatest(old.empty_at, outlast.now()) + starts * minute / allowed.rate
        RETURNING empty_at - (starts - 1) * minute / allowed.rate INTO empty;
        IF empty > outlast.now() + minute + minute / allowed.rate / 2 THEN  -- the half absorbs rounding
            RETURN QUERY SELECT 'starts_per_minute', allowed.rate,
                                ceil(extract(epoch FROM empty - outlast.now() - minute))::int;
        END IF;
    END IF;
END $$;

DROP INDEX outlast.old_runs;
CREATE INDEX old_runs_with_no_tenant ON outlast.runs (ended_at) WHERE tenant IS NULL AND ended_at IS NOT NULL AND NOT retained;

-- A control's id goes with the next op to end.
CREATE INDEX messages_with_no_op ON outlast.inbox (run_id) WHERE op IS NULL;
CREATE FUNCTION outlast.finish_controls(what json) RETURNS void LANGUAGE sql AS $$
    UPDATE outlast.inbox SET op = r.id FROM outlast.runs r
    WHERE r.id = (what->>'run_id') || ':' || (what->>'op') AND run_id = what->>'run_id' AND op IS NULL AND payload IS NULL
$$;

-- Erasure. A run that was answered from another's cache entry holds a copy of that answer. A copy of a run that has
-- been deleted gets a row here too, for each run that the deleted one held text of.
CREATE TABLE outlast.cache_hits (
    source text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL REFERENCES outlast.runs ON DELETE CASCADE,
    PRIMARY KEY (source, run_id)
);
CREATE INDEX cache_hits_of_a_run ON outlast.cache_hits (run_id);

CREATE FUNCTION outlast.note_cache_hit(what json) RETURNS void LANGUAGE sql AS $$
    INSERT INTO outlast.cache_hits SELECT source.id, hit.id FROM outlast.runs source, outlast.runs hit
    WHERE source.id = what->>'source' AND hit.id = what->>'run_id' AND source.tenant IS NOT DISTINCT FROM hit.tenant
    ON CONFLICT DO NOTHING
$$;

-- The run after it on its thread has been deleted. It cannot be retried, since that one may have done its work.
ALTER TABLE outlast.runs ADD superseded boolean NOT NULL DEFAULT false;

-- Whoever changes a run holds its lock, and then shares the keys of others to send them mail. Deleting a run waits for
-- both. So all that are to go are first locked in the way that shuts out no such sharer, parents first.
-- These functions give up well before Postgres would look for a deadlock, so that it is never a worker that is ended.
CREATE FUNCTION outlast.lock_trees(ids text[]) RETURNS void LANGUAGE plpgsql SET lock_timeout = '200ms' AS $$
DECLARE
    top record;
BEGIN
    FOR top IN SELECT id FROM outlast.runs WHERE id = ANY (ids) ORDER BY id LOOP
        PERFORM FROM outlast.runs WHERE id = top.id FOR NO KEY UPDATE;
        PERFORM outlast.lock_trees(ARRAY(
            SELECT id FROM outlast.runs WHERE parent = top.id AND retained AND ended_at IS NULL
        ));
    END LOOP;
END $$;

-- A copy shares its source's key while it commits, so none can once this returns.
CREATE FUNCTION outlast.shut_out_copies(ids text[]) RETURNS void LANGUAGE sql SET lock_timeout = '200ms' AS $$
    SELECT outlast.lock_trees(ids);
    SELECT FROM outlast.runs WHERE id = ANY (ids) ORDER BY id FOR UPDATE;
$$;

-- Delete runs with their children and keys. A worker that holds one of their tasks finds it gone, and cannot commit.
-- An agent may have any number of ended ops, so those are left for later batches.
CREATE OR REPLACE FUNCTION outlast.delete_runs(ids text[], erasure text)
RETURNS integer LANGUAGE plpgsql SET lock_timeout = '200ms' AS $$
DECLARE
    run outlast.runs;
    wanted text COLLATE "C";
    owner_id text;
    deleted integer := 0;
BEGIN
    PERFORM outlast.lock_trees(ids);
    FOR wanted IN SELECT unnest(ids) COLLATE "C" ORDER BY 1 LOOP
        SELECT * INTO run FROM outlast.runs WHERE id = wanted FOR UPDATE;
        CONTINUE WHEN NOT FOUND;
        owner_id := split_part(run.id, ':', 1);
        -- First, so that their copies become this run's, and are handed on with those.
        IF erasure IS NOT NULL THEN
            deleted := deleted + outlast.delete_runs(ARRAY(
                SELECT run_id FROM outlast.evidence WHERE outlast.in_tree(source, run.id)
            ), erasure);
        END IF;
        UPDATE outlast.erasures SET runs_deleted = runs_deleted + 1,
            entity_states_scrubbed = entity_states_scrubbed + (run.workflow = 'agent')::int,
            events_scrubbed = events_scrubbed + (SELECT count(*) FROM outlast.events WHERE run_id = run.id),
            stream_chunks_deleted = stream_chunks_deleted + (SELECT count(*) FROM outlast.previews WHERE run_id = run.id),
            cache_entries_deleted = cache_entries_deleted + (SELECT count(payload) FROM outlast.answers WHERE run_id = run.id)
        WHERE id = erasure;
        UPDATE outlast.runs SET superseded = true WHERE id = run.source AND thread_id = run.thread_id;
        -- So that a copy of a copy is still found from the original.
        run.source := coalesce(run.source, nullif(owner_id, run.id));
        WITH forks AS (UPDATE outlast.runs SET source = run.source WHERE outlast.in_tree(source, run.id) RETURNING id),
             hits AS (DELETE FROM outlast.cache_hits WHERE outlast.in_tree(source, run.id) RETURNING run_id),
             readers AS (DELETE FROM outlast.evidence WHERE outlast.in_tree(source, run.id) RETURNING run_id)
        INSERT INTO outlast.cache_hits SELECT source, id FROM (TABLE forks UNION TABLE hits UNION TABLE readers) AS copies, (
            SELECT run.source UNION SELECT source FROM outlast.evidence WHERE run_id = run.id
            UNION SELECT source FROM outlast.cache_hits WHERE outlast.in_tree(run_id, run.id)
        ) AS originals WHERE NOT outlast.in_tree(source, run.id) ON CONFLICT DO NOTHING;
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
        ), erasure);
    END LOOP;
    RETURN deleted;
END $$;

-- A named agent's messages, each stored once for all the ops whose windows hold it. An op adds those that are new to it.
CREATE TABLE outlast.passages (
    owner   text COLLATE "C" NOT NULL REFERENCES outlast.runs ON DELETE CASCADE,
    number  bigint NOT NULL,  -- of the op's run
    first   bigint NOT NULL,  -- no earlier passage is in its window, or in a later op's
    op      text COLLATE "C" REFERENCES outlast.runs ON DELETE SET NULL,
    payload bytea NOT NULL,
    PRIMARY KEY (owner, number)
);
CREATE INDEX passages_of_an_op ON outlast.passages (op) WHERE op IS NOT NULL;

CREATE FUNCTION outlast.add_passage(what json) RETURNS void LANGUAGE sql AS $$
    INSERT INTO outlast.passages SELECT parent, number, (what->>'first')::bigint, id, decode(what->>'payload', 'base64')
    FROM outlast.runs WHERE id = what->>'run_id'
$$;

CREATE FUNCTION outlast.drop_unread_passages() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM outlast.passages p WHERE owner = NEW.owner AND number BETWEEN NEW.first AND NEW.number AND op IS NULL AND (
        SELECT first <= p.number FROM outlast.passages
        WHERE owner = p.owner AND number > p.number AND op IS NOT NULL ORDER BY number LIMIT 1
    ) IS NOT TRUE;
    RETURN NULL;
END $$;
CREATE TRIGGER drop_unread_passages AFTER UPDATE OF op ON outlast.passages
FOR EACH ROW EXECUTE FUNCTION outlast.drop_unread_passages();

-- Durable code. The fence of a checkpoint, which keeps its task. The run is locked first, as in any change.
CREATE FUNCTION outlast.holds(run text, task text, held int) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM outlast.runs WHERE id = run FOR NO KEY UPDATE;
    PERFORM FROM outlast.tasks WHERE run_id = run AND name = task AND attempt = held FOR SHARE;
    RETURN FOUND;
END $$;

CREATE FUNCTION outlast.withdraw_wait(what json) RETURNS void LANGUAGE sql AS $$
    DELETE FROM outlast.tasks WHERE run_id = what->>'run_id' AND name = what->>'signal';
    UPDATE outlast.waits SET closed_by = (what->>'by')::int
    WHERE run_id = what->>'run_id' AND signal = what->>'signal' AND closed_by IS NULL;
$$;

CREATE FUNCTION outlast.stall(what json) RETURNS void LANGUAGE sql
AS $$ UPDATE outlast.runs SET stalled_at = outlast.now() WHERE id = what->>'run_id' AND ended_at IS NULL $$;

-- Reads that must not grow with the tables. An ordinary run writes to neither index.
CREATE INDEX runs_by_purpose ON outlast.runs (purpose, number) WHERE purpose <> 'agent';
CREATE INDEX audit_by_action ON outlast.audit (action, id);

-- A plan that is kept suits the average agent or tenant, and reads all the rows of a large one.
ALTER FUNCTION outlast.finish_messages SET plan_cache_mode = force_custom_plan;
ALTER FUNCTION outlast.forget_memory SET plan_cache_mode = force_custom_plan;
ALTER FUNCTION outlast.delete_runs SET plan_cache_mode = force_custom_plan;

-- A function that is given a run's id takes all its text in that collation, which these tables' keys are not in.
CREATE OR REPLACE FUNCTION outlast.budgets_of(who text)
RETURNS TABLE (tenant text, per text, tokens bigint, cost bigint, spent_tokens bigint, spent_cost bigint)
LANGUAGE sql STABLE AS $$
    SELECT DISTINCT ON (b.per) b.tenant, b.per, b.tokens, b.cost, coalesce(s.tokens, 0), coalesce(s.cost, 0)
    FROM outlast.budgets b
    LEFT JOIN outlast.spending s
        ON (s.tenant, s.per, s.since) = (who COLLATE "default", b.per, date_trunc(nullif(b.per, 'run'), outlast.now(), 'UTC'))
    WHERE b.tenant IN (who COLLATE "default", '') AND (b.per = 'run' OR who IS NOT NULL)
    ORDER BY b.per, b.tenant DESC
$$;

-- Where the ledger reaches a time. It bisects, because each request to a model would have to write an index twice.
CREATE FUNCTION outlast.ledger_id_at(wanted timestamptz) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    low bigint := 0;
    high bigint := (SELECT coalesce(max(id), 0) + 1 FROM outlast.ledger);
    middle bigint;
BEGIN
    WHILE low < high LOOP
        middle := (low + high) / 2;
        IF (SELECT at < wanted FROM outlast.ledger WHERE id >= middle ORDER BY id LIMIT 1) THEN
            low := middle + 1;
        ELSE
            high := middle;
        END IF;
    END LOOP;
    RETURN low;
END $$;

-- Finding runs. A tag is `name:value`.
CREATE TABLE outlast.tags (
    run_id text COLLATE "C" NOT NULL REFERENCES outlast.runs ON DELETE CASCADE,
    tag    text COLLATE "C" NOT NULL,
    number bigint NOT NULL,  -- the run's, as is the tenant
    tenant text,
    PRIMARY KEY (run_id, tag)
);
CREATE INDEX runs_by_tag ON outlast.tags (tag, number);
CREATE INDEX runs_of_a_tenant_by_tag ON outlast.tags (tenant, tag, number) WHERE tenant IS NOT NULL;
CREATE INDEX runs_by_stop ON outlast.runs (stop, number) WHERE stop <> 'completed';

CREATE FUNCTION outlast.index_tags() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO outlast.tags SELECT id, key || ':' || value, number, tenant
    FROM outlast.runs, json_each_text(NEW.data->'facts'->'tags') WHERE id = NEW.run_id;
    RETURN NULL;
END $$;
CREATE TRIGGER index_tags AFTER INSERT ON outlast.events FOR EACH ROW
WHEN (NEW.sequence = 1 AND NEW.data->'facts'->'tags' IS NOT NULL) EXECUTE FUNCTION outlast.index_tags();

-- Where a workflow's runs reach a time. It bisects, so that one index gives both the range and the order of a listing.
CREATE FUNCTION outlast.run_number_at(of_workflow text, wanted timestamptz) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    low bigint := 0;
    high bigint := (SELECT coalesce(max(number), 0) + 1 FROM outlast.runs WHERE workflow = of_workflow);
    middle bigint;
BEGIN
    WHILE low < high LOOP
        middle := (low + high) / 2;
        IF (
            SELECT created_at < wanted FROM outlast.runs WHERE workflow = of_workflow AND number >= middle
            ORDER BY number LIMIT 1
        ) THEN
            low := middle + 1;
        ELSE
            high := middle;
        END IF;
    END LOOP;
    RETURN low;
END $$;

-- The W3C trace context of whoever started the run, or its root.
ALTER TABLE outlast.runs ADD traceparent text;
CREATE FUNCTION outlast.inherit_trace() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    SELECT traceparent INTO NEW.traceparent FROM outlast.runs WHERE id = split_part(NEW.id, ':', 1);
    RETURN NEW;
END $$;
CREATE TRIGGER inherit_trace BEFORE INSERT ON outlast.runs
FOR EACH ROW WHEN (strpos(NEW.id, ':') > 0) EXECUTE FUNCTION outlast.inherit_trace();

ALTER TABLE outlast.api_keys ADD groups text[] NOT NULL DEFAULT '{}';

-- Only a reader of the full stream is shown it.
ALTER TABLE outlast.previews ADD is_detail boolean NOT NULL DEFAULT false;

-- A delivery goes with the run that it is of. A named agent never ends, so one of its own is left to retention.
CREATE FUNCTION outlast.release_notice(what json) RETURNS void LANGUAGE sql
AS $$ UPDATE outlast.runs SET retained = false WHERE id = what->>'run_id' AND id ~ '^agent_[^:]*:[^:]*$' $$;

-- A Lambda may now live for 30 minutes.
ALTER TABLE outlast.prefixes ALTER quiet_at SET DEFAULT outlast.now() + interval '35 minutes';
