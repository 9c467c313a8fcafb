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
