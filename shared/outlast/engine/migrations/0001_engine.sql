-- A run is a state machine. Its row holds the state, and its events are the history that led there.
-- A task is work that the run is owed: deciding on new events, a timer, or an activity.
-- A wait is a question to the outside, closed once by an answer, its deadline or the run's end.
--
-- Lock order: one run (FOR NO KEY UPDATE), then its tasks and waits.
-- User text is only ever in a payload column, behind the codec. The json columns hold ids and counts.

-- The only clock. Tests replace it.
CREATE FUNCTION outlast.now() RETURNS timestamptz LANGUAGE sql STABLE AS 'SELECT statement_timestamp()';

CREATE TABLE outlast.runs (
    id          text COLLATE "C" PRIMARY KEY,  -- sorts by start time
    workflow    text NOT NULL,
    kind        text NOT NULL,
    tenant      text,
    thread_id   text NOT NULL,
    thread_position integer NOT NULL,
    source      text COLLATE "C",              -- the run whose conversation it began with a copy of
    version     smallint NOT NULL,             -- the newest format in its state, events and tasks
    status      text NOT NULL DEFAULT 'running',
    stop        text,
    result      integer,                       -- the event that holds its output or failure
    state       json,
    sequence    integer NOT NULL DEFAULT 0,    -- its last event
    decided     integer NOT NULL DEFAULT 0,    -- the last event folded into state
    digest      bytea NOT NULL DEFAULT '',     -- a hash chain over all its events
    created_at  timestamptz NOT NULL DEFAULT outlast.now(),
    ended_at    timestamptz,
    stalled_at  timestamptz,
    request_key    bytea,                      -- a hash of the tenant and the idempotency key
    request_digest bytea,
    CONSTRAINT ended_runs_have_an_end_time CHECK ((ended_at IS NULL) = (status IN ('running', 'suspended'))),
    CONSTRAINT only_recorded_events_are_decided CHECK (decided <= sequence)
);
CREATE UNIQUE INDEX one_run_per_request ON outlast.runs (request_key) WHERE request_key IS NOT NULL;
-- Of two runs that follow the same one, only one can start, so a thread never branches.
CREATE UNIQUE INDEX one_run_per_place ON outlast.runs (thread_id, coalesce(tenant, ''), thread_position);
CREATE INDEX runs_of_a_tenant ON outlast.runs (tenant, id) WHERE tenant IS NOT NULL;
CREATE INDEX copies_of_a_run ON outlast.runs (source) WHERE source IS NOT NULL;
CREATE INDEX stalled_runs ON outlast.runs (stalled_at) WHERE stalled_at IS NOT NULL;

CREATE TABLE outlast.data_keys (
    owner   text COLLATE "C" PRIMARY KEY,  -- a run, or `deployment`
    wrapped bytea NOT NULL,
    master  text COLLATE "C" NOT NULL      -- the key that wrapped it
);
CREATE INDEX data_keys_by_master ON outlast.data_keys (master);

CREATE TABLE outlast.events (
    at       timestamptz NOT NULL,
    sequence integer NOT NULL,
    version  smallint NOT NULL,
    run_id   text COLLATE "C" NOT NULL REFERENCES outlast.runs ON DELETE CASCADE,
    type     text NOT NULL,
    data     json NOT NULL,
    payload  bytea,
    PRIMARY KEY (run_id, sequence)
);
-- The codec has already compressed it.
ALTER TABLE outlast.events ALTER payload SET STORAGE EXTERNAL;

CREATE TABLE outlast.tasks (
    run_id       text COLLATE "C" NOT NULL REFERENCES outlast.runs ON DELETE CASCADE,
    name         text COLLATE "C" NOT NULL,
    type         text NOT NULL,
    queue        text NOT NULL,
    version      smallint NOT NULL,
    input        json NOT NULL,
    due_at       timestamptz NOT NULL,
    attempt      integer NOT NULL DEFAULT 0,  -- the fencing token: every claim raises it
    max_attempts integer NOT NULL,
    holder       text,                        -- lets a worker find a claim whose reply it never got
    lease_until  timestamptz,
    sweep_at     timestamptz NOT NULL,        -- when the sweeper takes its message for lost
    sweeps       integer NOT NULL DEFAULT 0,
    PRIMARY KEY (run_id, name),
    CONSTRAINT a_lease_has_a_holder CHECK ((holder IS NULL) = (lease_until IS NULL))
);
CREATE INDEX tasks_to_sweep ON outlast.tasks (sweep_at);
CREATE INDEX tasks_in_a_queue ON outlast.tasks (due_at) WHERE holder IS NULL;  -- for the queue age

-- What an activity shows of its work so far. It goes with its task.
CREATE TABLE outlast.previews (
    run_id  text COLLATE "C" NOT NULL,
    task    text COLLATE "C" NOT NULL,
    place   integer[] NOT NULL,  -- the run's last event at the claim, the attempt, and the number within it
    at      timestamptz NOT NULL DEFAULT outlast.now(),
    payload bytea NOT NULL,
    PRIMARY KEY (run_id, place, task),
    FOREIGN KEY (run_id, task) REFERENCES outlast.tasks ON DELETE CASCADE
);

CREATE TABLE outlast.waits (
    run_id    text COLLATE "C" NOT NULL REFERENCES outlast.runs ON DELETE CASCADE,
    signal    text COLLATE "C" NOT NULL,
    type      text NOT NULL,
    tenant    text,
    request   integer NOT NULL,  -- the event that holds the question
    deadline  timestamptz NOT NULL,
    closed_by integer,           -- the event that won it
    PRIMARY KEY (run_id, signal)
);
CREATE INDEX open_waits ON outlast.waits (type, run_id, request) WHERE closed_by IS NULL;
CREATE INDEX open_waits_of_a_tenant ON outlast.waits (type, tenant, run_id, request) WHERE closed_by IS NULL;

-- Every change to a run. It saves nothing, and returns no row, if the run is not as its writer read it or the task to
-- finish is not the writer's. It is a function so that a step costs one round trip, on plans that are kept.
CREATE FUNCTION outlast.save_run(change json, digest_before bytea, digest_after bytea, payloads bytea[])
RETURNS TABLE (saved_at timestamptz, added text[]) LANGUAGE plpgsql AS $$
DECLARE
    new record;
    run_tenant text;
    hook record;
    one_second CONSTANT interval := '1 second';
BEGIN
    SELECT * INTO new FROM json_to_record(change) AS (
        id text COLLATE "C", version smallint, status text, stop text, result int, state json, sequence int, decided int,
        decided_before int, events json, tasks json, finish json, waits json, close json, ended_by int,
        hooks json
    );
    SELECT tenant INTO run_tenant FROM outlast.runs
    WHERE id = new.id AND digest = digest_before AND decided = new.decided_before FOR NO KEY UPDATE;
    IF NOT FOUND THEN RETURN; END IF;

    IF new.finish IS NOT NULL THEN
        -- The fence. Only a newer claim or the run's end takes a task away; an expired lease alone does not.
        DELETE FROM outlast.tasks
        WHERE run_id = new.id AND name = new.finish->>'name' AND attempt = (new.finish->>'attempt')::int;
        IF NOT FOUND THEN RETURN; END IF;
    END IF;

    saved_at := outlast.now();
    UPDATE outlast.runs
    SET status = new.status, stop = new.stop, result = new.result, state = new.state, sequence = new.sequence,
        decided = new.decided, digest = digest_after, version = greatest(version, new.version),
        ended_at = CASE WHEN new.ended_by IS NULL THEN ended_at ELSE saved_at END,
        stalled_at = CASE WHEN new.ended_by IS NULL AND new.decided = new.decided_before THEN stalled_at END
    WHERE id = new.id;
    INSERT INTO outlast.events (run_id, at, version, sequence, type, data, payload)
    SELECT new.id, saved_at, new.version, event.*
    FROM ROWS FROM (json_to_recordset(new.events) AS (sequence int, type text, data json), unnest(payloads)) AS event;

    IF new.decided > new.decided_before THEN
        DELETE FROM outlast.tasks WHERE run_id = new.id AND name = 'decide';
    END IF;
    -- A run that is already owed a decision is not owed a second.
    WITH task AS (
        INSERT INTO outlast.tasks
            (run_id, version, name, type, queue, input, max_attempts, due_at, attempt, holder, lease_until, sweep_at)
        SELECT new.id, new.version, t.name, t.type, t.queue, t.input, t.max_attempts, saved_at + t.delay * one_second,
               (t.holder IS NOT NULL)::int, t.holder, saved_at + t.lease * one_second,
               saved_at + coalesce(t.lease, t.delay + 30) * one_second
        FROM json_to_recordset(new.tasks) AS t (
            name text, type text, queue text, input json, max_attempts int, delay float8, holder text, lease float8
        )
        ON CONFLICT DO NOTHING RETURNING name
    )
    SELECT coalesce(array_agg(name), '{}') INTO added FROM task;

    IF new.waits IS NOT NULL THEN
        INSERT INTO outlast.waits (run_id, tenant, signal, type, request, deadline)
        SELECT new.id, run_tenant, w.signal, w.type, w.request, saved_at + w.timeout * one_second
        FROM json_to_recordset(new.waits) AS w (signal text, type text, request int, timeout float8);
    END IF;
    IF new.close IS NOT NULL THEN  -- a wait's timer is the task of the same name
        DELETE FROM outlast.tasks WHERE run_id = new.id AND name = new.close->>'signal';
        UPDATE outlast.waits SET closed_by = (new.close->>'by')::int
        WHERE run_id = new.id AND signal = new.close->>'signal';
    END IF;
    IF new.ended_by IS NOT NULL THEN  -- a worker that holds one of these tasks finds it gone, and so cannot commit
        DELETE FROM outlast.tasks WHERE run_id = new.id;
        UPDATE outlast.waits SET closed_by = new.ended_by WHERE run_id = new.id AND closed_by IS NULL;
    END IF;
    FOR hook IN SELECT * FROM json_to_recordset(new.hooks) AS (function text, argument json) LOOP
        EXECUTE format('SELECT outlast.%I($1)', hook.function) USING hook.argument;
    END LOOP;
    RETURN NEXT;
END $$;

-- A Lambda frozen inside a transaction must not hold its run's lock for ever.
-- It is set on the role because SET would pin an RDS Proxy connection.
DO $$ BEGIN
    EXECUTE format(
        'ALTER ROLE CURRENT_USER IN DATABASE %I SET idle_in_transaction_session_timeout = ''60s''',
        current_database()
    );
END $$;
