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
