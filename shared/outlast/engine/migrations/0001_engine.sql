-- A run is a state machine. Its row holds the state, and its events are the history that led there.
-- A task is work that the run is owed: deciding on new events, a timer, or an activity.
-- A wait is a question to the outside, closed once by an answer, its deadline or the run's end.
--
-- Lock order: one run (FOR NO KEY UPDATE), then its tasks and waits.
-- User text is only ever in events.payload, behind the codec. The json columns hold ids and counts.

-- The only clock. Tests replace it.
CREATE FUNCTION outlast.now() RETURNS timestamptz LANGUAGE sql STABLE AS 'SELECT statement_timestamp()';

CREATE TABLE outlast.runs (
    id          text COLLATE "C" PRIMARY KEY,  -- sorts by start time
    workflow    text NOT NULL,
    kind        text NOT NULL,
    tenant      text,
    thread_id   text NOT NULL,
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
CREATE INDEX runs_of_a_tenant ON outlast.runs (tenant, id) WHERE tenant IS NOT NULL;
CREATE INDEX stalled_runs ON outlast.runs (stalled_at) WHERE stalled_at IS NOT NULL;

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

CREATE TABLE outlast.waits (
    run_id    text COLLATE "C" NOT NULL REFERENCES outlast.runs ON DELETE CASCADE,
    signal    text COLLATE "C" NOT NULL,
    tenant    text,
    request   integer NOT NULL,  -- the event that holds the question
    deadline  timestamptz NOT NULL,
    closed_by integer,           -- the event that won it
    PRIMARY KEY (run_id, signal)
);
CREATE INDEX open_waits ON outlast.waits (run_id, request) WHERE closed_by IS NULL;
CREATE INDEX open_waits_of_a_tenant ON outlast.waits (tenant, run_id, request) WHERE closed_by IS NULL;

-- A Lambda frozen inside a transaction must not hold its run's lock for ever.
-- It is set on the role because SET would pin an RDS Proxy connection.
DO $$ BEGIN
    EXECUTE format(
        'ALTER ROLE CURRENT_USER IN DATABASE %I SET idle_in_transaction_session_timeout = ''60s''',
        current_database()
    );
END $$;
