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

-- A control's id goes with the next op to end.
CREATE INDEX messages_with_no_op ON outlast.inbox (run_id) WHERE op IS NULL;
CREATE FUNCTION outlast.finish_controls(what json) RETURNS void LANGUAGE sql AS $$
    UPDATE outlast.inbox SET op = r.id FROM outlast.runs r
    WHERE r.id = (what->>'run_id') || ':' || (what->>'op') AND run_id = what->>'run_id' AND op IS NULL AND payload IS NULL
$$;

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
