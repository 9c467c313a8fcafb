-- A blob that a request has brought is listed for sweeping before it is written, until a commit takes it.
CREATE FUNCTION outlast.keep_blob(what json) RETURNS void LANGUAGE sql
AS $$ DELETE FROM outlast.prefixes WHERE place = what->>'place' $$;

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

-- A Lambda may live for 30 minutes.
ALTER TABLE outlast.prefixes ALTER quiet_at SET DEFAULT outlast.now() + interval '35 minutes';
