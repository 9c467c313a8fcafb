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
