-- Old and new Lambdas overlap in a deploy. Format 1's workers leave a newer run alone, but its api folds the state of
-- any run that it is asked about, and its workflow function takes in any mail. Both would drop the fields that they do
-- not know. So the name that they call now refuses those two things, and later formats call the function itself.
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
