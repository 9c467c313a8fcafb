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
