-- Named agents, their inboxes, and memory.
--
-- Lock order: a run, then its row here, then a memory and its episodes.

-- What to list an agent by. Its run's state is the authority, and each decision copies this much of it here.
CREATE TABLE outlast.agents (
    run_id         text COLLATE "C" PRIMARY KEY REFERENCES outlast.runs ON DELETE CASCADE,
    tenant         text,
    kind           text NOT NULL,
    name           text NOT NULL,
    is_schedule    boolean NOT NULL,
    status         text NOT NULL DEFAULT 'idle',
    next_wake_at   timestamptz,
    profile_timing text COLLATE "C" NOT NULL DEFAULT 'null',  -- as the agent last heard it
    profile_version text,
    passing        boolean NOT NULL DEFAULT false,
    last_pass_at   timestamptz,
    pause_reason   bytea,
    heartbeat      bytea
);
CREATE INDEX agents_of_a_tenant ON outlast.agents (tenant, run_id) WHERE tenant IS NOT NULL;
CREATE INDEX busy_agents ON outlast.agents (status, run_id) WHERE status <> 'idle';
CREATE INDEX waking_agents ON outlast.agents (next_wake_at, run_id) WHERE next_wake_at IS NOT NULL;
CREATE INDEX agents_by_timing ON outlast.agents (kind, profile_timing) WHERE NOT is_schedule;
CREATE INDEX schedules ON outlast.agents (run_id) WHERE is_schedule;

CREATE FUNCTION outlast.publish_agent(what json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    new record;
BEGIN
    SELECT * INTO new FROM json_to_record(what)
    AS (run_id text COLLATE "C", status text, wake_at float8, profile_timing text, passing boolean, keep text[],
        profile_version text);
    UPDATE outlast.agents
    SET status = new.status, next_wake_at = to_timestamp(new.wake_at), profile_timing = new.profile_timing,
        profile_version = new.profile_version, passing = new.passing,
        last_pass_at = CASE WHEN new.passing AND NOT passing THEN outlast.now() ELSE last_pass_at END
    WHERE run_id = new.run_id;
    -- From now on, retention may take them.
    UPDATE outlast.runs SET retained = false
    WHERE parent = new.run_id AND retained AND ended_at IS NOT NULL AND split_part(id, ':', 2) <> ALL (new.keep);
END $$;

-- A message's text is here until its op has ended. Its id stays as long as that op, so that a repeat is known.
CREATE TABLE outlast.inbox (
    run_id  text COLLATE "C" NOT NULL REFERENCES outlast.runs ON DELETE CASCADE,
    id      text COLLATE "C" NOT NULL,
    op      text COLLATE "C" REFERENCES outlast.runs ON DELETE CASCADE,
    asker   text COLLATE "C",  -- the run that waits for its reply
    payload bytea,
    PRIMARY KEY (run_id, id)
);
CREATE INDEX questions_of_a_run ON outlast.inbox (asker) WHERE asker IS NOT NULL;
CREATE INDEX messages_of_an_op ON outlast.inbox (op) WHERE op IS NOT NULL;

CREATE FUNCTION outlast.stop_asking(what json) RETURNS void LANGUAGE sql
AS $$ UPDATE outlast.inbox SET asker = NULL WHERE asker = what->>'run_id' $$;

CREATE FUNCTION outlast.finish_messages(what json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    done record;
BEGIN
    SELECT * INTO done FROM json_to_record(what) AS (run_id text COLLATE "C", op text, ids text[]);
    -- The byte 2 begins the name of a blob, which is in a place of its own.
    PERFORM outlast.discard(json_build_object(
        'place', replace(regexp_replace(encode(substr(payload, 2), 'escape'), '/[^/]*$', ''), '/', ':')
    )) FROM outlast.inbox WHERE run_id = done.run_id AND id = ANY (done.ids) AND get_byte(payload, 0) = 2;
    UPDATE outlast.inbox SET payload = NULL, asker = NULL, op = (SELECT id FROM outlast.runs WHERE id = done.run_id || ':' || done.op)
    WHERE run_id = done.run_id AND id = ANY (done.ids);
END $$;

-- For a run that is being erased: what it asked of peers is not handled, and those that asked it wait no longer.
CREATE FUNCTION outlast.withdraw_questions(run outlast.runs) RETURNS void LANGUAGE sql AS $$
    SELECT outlast.finish_messages(json_build_object('run_id', run_id, 'ids', ARRAY[id]))
    FROM outlast.inbox WHERE asker = run.id;
    SELECT outlast.reach_others(run.id, run.version, NULL, json_agg(json_build_object(
        'run_id', asker, 'name', 'mail:' || run.id || ':erased', 'input', '{"type": "peer_refused", "data": {}}'::json
    )), false) FROM outlast.inbox WHERE run_id = run.id AND asker IS NOT NULL HAVING count(*) > 0;
$$;

-- One scope's entries, under a data key of its own. A reset deletes the row, so its id tells one life from the next.
CREATE TABLE outlast.memories (
    id            text COLLATE "C" PRIMARY KEY,
    tenant        text,
    scope         text NOT NULL,
    payload       bytea,
    entries       integer NOT NULL DEFAULT 0,
    episodes_lost integer NOT NULL DEFAULT 0  -- evicted unconsolidated, since the last pass
);
CREATE UNIQUE INDEX one_memory_per_scope ON outlast.memories (coalesce(tenant, ''), scope);

-- What became of an edit, so that a repeat has the same outcome.
CREATE TABLE outlast.memory_edits (
    run_id  text COLLATE "C" NOT NULL REFERENCES outlast.runs ON DELETE CASCADE,
    key     text COLLATE "C" NOT NULL,
    outcome json NOT NULL,
    PRIMARY KEY (run_id, key)
);

CREATE TABLE outlast.episodes (
    memory_id    text COLLATE "C" NOT NULL REFERENCES outlast.memories ON DELETE CASCADE,
    number       bigint NOT NULL,  -- of its op's run
    run_id       text COLLATE "C" NOT NULL,
    stop         text,
    at           timestamptz NOT NULL DEFAULT outlast.now(),
    consolidated boolean NOT NULL DEFAULT false,
    payload      bytea NOT NULL,
    PRIMARY KEY (memory_id, number)
);
CREATE INDEX pending_episodes ON outlast.episodes (memory_id, at) WHERE NOT consolidated;

CREATE FUNCTION outlast.append_episode(what json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    new record;
BEGIN
    SELECT * INTO new FROM json_to_record(what)
    AS (memory_id text COLLATE "C", number bigint, op text, stop text, payload text, most int);
    PERFORM FROM outlast.memories WHERE id = new.memory_id FOR UPDATE;
    IF NOT FOUND THEN RETURN; END IF;  -- it was reset
    INSERT INTO outlast.episodes (memory_id, number, run_id, stop, payload)
    VALUES (new.memory_id, new.number, new.op, new.stop, decode(new.payload, 'base64'));
    WITH evicted AS (
        DELETE FROM outlast.episodes WHERE memory_id = new.memory_id AND number <= (
            SELECT number FROM outlast.episodes WHERE memory_id = new.memory_id
            ORDER BY number DESC OFFSET new.most LIMIT 1
        ) RETURNING consolidated
    )
    UPDATE outlast.memories SET episodes_lost = episodes_lost + (SELECT count(*) FROM evicted WHERE NOT consolidated)
    WHERE id = new.memory_id;
END $$;

CREATE FUNCTION outlast.scope_of(agent outlast.agents) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT 'agent:' || agent.kind || '/' || agent.name $$;

-- Every memory of a tenant if `which` is NULL. An erasure, if there is one, counts what went.
CREATE FUNCTION outlast.forget_memory(who text, which text, erasure text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    memory record;
BEGIN
    FOR memory IN SELECT id, entries FROM outlast.memories
        WHERE coalesce(tenant, '') = coalesce(who, '') AND (which IS NULL OR scope = which) FOR UPDATE
    LOOP
        UPDATE outlast.erasures SET facts_erased = facts_erased + memory.entries,
            episodes_erased = episodes_erased + (SELECT count(*) FROM outlast.episodes WHERE memory_id = memory.id)
        WHERE id = erasure;
        DELETE FROM outlast.memories WHERE id = memory.id;
        DELETE FROM outlast.data_keys WHERE owner = memory.id;
    END LOOP;
END $$;

CREATE FUNCTION outlast.reset_memory(what json) RETURNS void LANGUAGE sql AS $$
    SELECT outlast.forget_memory(tenant, outlast.scope_of(a), NULL) FROM outlast.agents a WHERE run_id = what->>'run_id'
$$;

-- The reports of the firings that start consolidation passes, for 30 days.
CREATE TABLE outlast.firings (
    id     text COLLATE "C" PRIMARY KEY,
    at     timestamptz NOT NULL DEFAULT outlast.now(),
    tenant text,
    by     text NOT NULL,
    counts json NOT NULL,
    passes text[] NOT NULL
);
CREATE INDEX firings_by_time ON outlast.firings (at);
