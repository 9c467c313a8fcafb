-- What model calls cost, the caps on that, and the answers that can be reused.
-- Tokens are input plus output. Cost is in millionths of a US dollar.
--
-- Lock order: a run and its tasks, then `lock_spending` for its tenant or tree, then for its mesh, then these tables.

-- One row for each request to a model. It begins as a reservation, and outlives its run.
CREATE TABLE outlast.ledger (
    id                 bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at                 timestamptz NOT NULL DEFAULT outlast.now(),
    input_tokens       bigint NOT NULL,
    output_tokens      bigint NOT NULL,
    cost               bigint,            -- NULL when the model has no known price
    cache_read_tokens  integer NOT NULL DEFAULT 0,
    cache_write_tokens integer NOT NULL DEFAULT 0,
    latency_ms         integer,
    attempt            integer NOT NULL,
    number             integer NOT NULL,  -- of the request within the attempt
    run_id             text COLLATE "C" NOT NULL,
    task               text COLLATE "C" NOT NULL,
    tenant             text,
    mesh               text,
    kind               text NOT NULL,
    model              text NOT NULL,
    status             text NOT NULL DEFAULT 'reserved',
    UNIQUE (run_id, task, attempt, number)
);
CREATE INDEX ledger_by_time ON outlast.ledger USING brin (at) WITH (autosummarize = on);
CREATE INDEX ledger_of_a_tenant ON outlast.ledger (tenant, at) WHERE tenant IS NOT NULL;
CREATE INDEX ledger_of_a_mesh ON outlast.ledger (mesh, at) WHERE mesh IS NOT NULL;
CREATE INDEX reservations ON outlast.ledger (tenant) WHERE status = 'reserved';

-- Those whose worker may yet settle them.
CREATE VIEW outlast.open_reservations AS
SELECT l.* FROM outlast.ledger l JOIN outlast.tasks t ON (t.run_id, t.name, t.attempt) = (l.run_id, l.task, l.attempt)
WHERE l.status = 'reserved';

-- The ledger's sums, so that a check costs the same however long the ledger is.
CREATE TABLE outlast.spending (
    tenant text NOT NULL,
    per    text NOT NULL,
    since  timestamptz NOT NULL,
    tokens bigint NOT NULL,
    cost   bigint NOT NULL,
    PRIMARY KEY (tenant, per, since)
);

CREATE TABLE outlast.budgets (
    tenant text NOT NULL,  -- '' holds for each tenant that has none of its own
    per    text NOT NULL CONSTRAINT known_period CHECK (per IN ('run', 'hour', 'day', 'month')),
    tokens bigint,
    cost   bigint,
    PRIMARY KEY (tenant, per)
);

-- A tenant's budgets, with what it has spent of each in the present period. A run with no tenant has only `run`.
CREATE FUNCTION outlast.budgets_of(who text)
RETURNS TABLE (tenant text, per text, tokens bigint, cost bigint, spent_tokens bigint, spent_cost bigint)
LANGUAGE sql STABLE AS $$
    SELECT DISTINCT ON (b.per) b.tenant, b.per, b.tokens, b.cost, coalesce(s.tokens, 0), coalesce(s.cost, 0)
    FROM outlast.budgets b
    LEFT JOIN outlast.spending s
        ON (s.tenant, s.per, s.since) = (who, b.per, date_trunc(nullif(b.per, 'run'), outlast.now(), 'UTC'))
    WHERE b.tenant IN (who, '') AND (b.per = 'run' OR who IS NOT NULL)
    ORDER BY b.per, b.tenant DESC
$$;

-- `per` is `day`, `month`, or the seconds in a window. The sums are those of the period that began at `since`.
CREATE TABLE outlast.mesh_budgets (
    mesh         text PRIMARY KEY,
    per          text NOT NULL,
    tokens       bigint,
    cost         bigint,
    since        timestamptz,
    spent_tokens bigint NOT NULL DEFAULT 0,
    spent_cost   bigint NOT NULL DEFAULT 0
);

CREATE FUNCTION outlast.period_length(per text) RETURNS interval LANGUAGE sql STABLE
AS $$ SELECT (CASE WHEN per IN ('day', 'month') THEN '1 ' || per ELSE per || ' seconds' END)::interval $$;

CREATE FUNCTION outlast.period_start(per text) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT CASE per WHEN 'month' THEN date_trunc(per, outlast.now(), 'UTC')
           ELSE date_bin(outlast.period_length(per), outlast.now(), 'epoch') END
$$;

CREATE VIEW outlast.mesh_budgets_now AS
SELECT mesh, per, tokens, cost AS cost_usd_micros, began_at,
       (began_at AT TIME ZONE 'UTC' + outlast.period_length(per)) AT TIME ZONE 'UTC' AS ends_at,
       CASE WHEN since = began_at THEN spent_tokens ELSE 0 END AS spent_tokens,
       CASE WHEN since = began_at THEN spent_cost ELSE 0 END AS spent_usd_micros
FROM outlast.mesh_budgets, outlast.period_start(per) AS began_at;

-- The top of a run's tree. An agent's ops are each the top of their own.
CREATE FUNCTION outlast.root_of(run text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT split_part(run, ':', 1) || CASE WHEN run ~ '^(agent|schedule)_' THEN ':' || split_part(run, ':', 2) ELSE '' END $$;

CREATE FUNCTION outlast.lock_spending(spender text) RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock(hashtextextended('outlast.spending ' || spender, 0)) $$;

CREATE FUNCTION outlast.keep_sums() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    more_tokens bigint := coalesce(NEW.input_tokens + NEW.output_tokens, 0)
                        - coalesce(OLD.input_tokens + OLD.output_tokens, 0);
    more_cost bigint := coalesce(NEW.cost, 0) - coalesce(OLD.cost, 0);
    spender text := coalesce(NEW.tenant, OLD.tenant);
    entry outlast.ledger := CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
BEGIN
    IF entry.mesh IS NOT NULL THEN
        PERFORM outlast.lock_spending(coalesce(spender, outlast.root_of(entry.run_id)));
        PERFORM outlast.lock_spending('mesh ' || entry.mesh);
        UPDATE outlast.mesh_budgets b
        SET since = began_at, spent_tokens = n.spent_tokens + more_tokens, spent_cost = n.spent_usd_micros + more_cost
        FROM outlast.mesh_budgets_now n WHERE b.mesh = entry.mesh AND n.mesh = entry.mesh AND entry.at >= began_at;
    END IF;
    IF spender IS NULL THEN RETURN NULL; END IF;
    PERFORM outlast.lock_spending(spender);
    INSERT INTO outlast.spending AS s
    SELECT spender, per, date_trunc(per, coalesce(NEW.at, OLD.at), 'UTC'), more_tokens, more_cost
    FROM unnest(ARRAY['hour', 'day', 'month']) AS per
    ON CONFLICT (tenant, per, since) DO UPDATE SET tokens = s.tokens + more_tokens, cost = s.cost + more_cost;
    RETURN NULL;
END $$;
CREATE TRIGGER keep_sums AFTER INSERT OR DELETE OR UPDATE OF input_tokens, output_tokens, cost ON outlast.ledger
FOR EACH ROW EXECUTE FUNCTION outlast.keep_sums();

-- What a request needs reserved. The rates are per token, and NULL for a model with no known price.
CREATE TYPE outlast.need AS (
    model text, input bigint, output bigint,
    flexible boolean,  -- a shorter reply will do
    input_rate numeric, output_rate numeric,
    mesh text,
    run_budgets json  -- its own and those above it, each over the tree of a `run_id`
);

-- The longest reply that every budget allows after the prompt, or NULL if none bears on it.
CREATE FUNCTION outlast.reply_room(run text, spender text, need outlast.need, once_settled boolean)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    cap record;
    freed record;
    cost_left numeric;
    room bigint;
BEGIN
    FOR cap IN
        SELECT per, outlast.root_of(run) AS top, tokens, cost, spent_tokens, spent_cost, NULL::timestamptz AS began_at
        FROM outlast.budgets_of(spender)
        UNION ALL SELECT 'run', own.*, 0, 0, NULL
        FROM json_to_recordset(need.run_budgets) AS own (run_id text, tokens bigint, cost bigint)
        UNION ALL SELECT 'mesh', NULL, tokens, cost_usd_micros, spent_tokens, spent_usd_micros, began_at
        FROM outlast.mesh_budgets_now WHERE need.mesh IS NOT NULL AND mesh = need.mesh
    LOOP
        IF cap.per = 'run' THEN
            SELECT coalesce(sum(input_tokens + output_tokens), 0), coalesce(sum(cost), 0)
            INTO cap.spent_tokens, cap.spent_cost FROM outlast.ledger WHERE outlast.in_tree(run_id, cap.top);
        END IF;
        IF once_settled THEN
            SELECT coalesce(sum(input_tokens + output_tokens), 0) AS tokens, coalesce(sum(cost), 0) AS cost
            INTO freed FROM outlast.open_reservations
            WHERE CASE cap.per WHEN 'run' THEN outlast.in_tree(run_id, cap.top)
                  WHEN 'mesh' THEN mesh = need.mesh AND at >= cap.began_at
                  ELSE tenant = spender AND at >= date_trunc(cap.per, outlast.now(), 'UTC') END;
            cap.spent_tokens := cap.spent_tokens - freed.tokens;
            cap.spent_cost := cap.spent_cost - freed.cost;
        END IF;
        -- A model may turn out to have a price only once it has answered, so an overdrawn budget stops it too.
        cost_left := cap.cost - cap.spent_cost - coalesce(need.input * need.input_rate, 0);
        room := least(
            room, cap.tokens - cap.spent_tokens - need.input,
            CASE WHEN cost_left < 0 THEN 0 ELSE floor(cost_left / nullif(need.output_rate, 0)) END
        );
    END LOOP;
    RETURN room;
END $$;

-- Replace reservations with what was used. One with no status was never sent, and is dropped.
-- A `lost` row is final, since a job's report may have counted it.
CREATE FUNCTION outlast.settle(what json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    step outlast.ledger := json_populate_record(NULL::outlast.ledger, what);
    used outlast.ledger;
BEGIN
    FOR used IN SELECT * FROM json_populate_recordset(NULL::outlast.ledger, what->'requests') LOOP
        IF used.status IS NULL THEN
            DELETE FROM outlast.ledger
            WHERE (run_id, task, attempt, number) = (step.run_id, step.task, step.attempt, used.number) AND status <> 'lost';
        ELSE
            UPDATE outlast.ledger
            SET (status, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost, latency_ms) = (
                used.status, used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens,
                used.cost, used.latency_ms
            )
            WHERE (run_id, task, attempt, number) = (step.run_id, step.task, step.attempt, used.number) AND status <> 'lost';
        END IF;
    END LOOP;
END $$;

-- The verdict is `granted`, `blocked` by reservations that may yet shrink, `refused`, or `fenced`.
-- `reply_cap` is set if a budget depends on the reply's length. Nothing is written if the row is there and enough.
-- `parked_until` is set if only what its mesh has spent in this period is in the way.
CREATE FUNCTION outlast.reserve(run text, task_name text, task_attempt int, request int, wanted json)
RETURNS TABLE (verdict text, reply_cap bigint, parked_until float8) LANGUAGE plpgsql AS $$
DECLARE
    need outlast.need := json_populate_record(NULL::outlast.need, wanted);
    owner record;
    room bigint;
    eventual bigint;
    output bigint := need.output;
BEGIN
    SELECT tenant INTO owner FROM outlast.open_reservations
    WHERE (run_id, task, attempt, number) = (run, task_name, task_attempt, request)
      AND model = need.model AND input_tokens >= need.input AND output_tokens >= need.output;
    IF FOUND THEN
        room := outlast.reply_room(run, owner.tenant, need, false);
        RETURN QUERY SELECT 'granted', CASE WHEN room IS NOT NULL THEN output END, NULL::float8;
        RETURN;
    END IF;

    SELECT tenant, kind INTO owner FROM outlast.runs WHERE id = run;
    PERFORM outlast.lock_spending(coalesce(owner.tenant, outlast.root_of(run)));
    IF need.mesh IS NOT NULL THEN PERFORM outlast.lock_spending('mesh ' || need.mesh); END IF;
    DELETE FROM outlast.ledger
    WHERE (run_id, task, attempt, number) = (run, task_name, task_attempt, request) AND status <> 'lost';
    IF NOT EXISTS (SELECT FROM outlast.tasks WHERE (run_id, name, attempt) = (run, task_name, task_attempt)) THEN
        RETURN QUERY SELECT 'fenced', NULL::bigint, NULL::float8;
        RETURN;
    END IF;
    room := outlast.reply_room(run, owner.tenant, need, false);
    IF room < output THEN
        eventual := outlast.reply_room(run, owner.tenant, need, true);
        IF need.flexible THEN output := greatest(1, least(output, eventual)); END IF;
        IF room < output THEN
            SELECT extract(epoch FROM ends_at) INTO parked_until FROM outlast.mesh_budgets_now
            WHERE mesh = need.mesh AND spent_tokens > 0;
            need.mesh := NULL;
            IF outlast.reply_room(run, owner.tenant, need, true) < output THEN parked_until := NULL; END IF;
            RETURN QUERY SELECT CASE WHEN eventual < output THEN 'refused' ELSE 'blocked' END, NULL::bigint, parked_until;
            RETURN;
        END IF;
    END IF;
    INSERT INTO outlast.ledger
        (run_id, task, attempt, number, tenant, mesh, kind, model, input_tokens, output_tokens, cost)
    VALUES (run, task_name, task_attempt, request, owner.tenant, need.mesh, owner.kind, need.model, need.input, output,
            ceil(need.input * need.input_rate + output * need.output_rate));
    RETURN QUERY SELECT 'granted', CASE WHEN room IS NOT NULL THEN output END, NULL::float8;
END $$;

-- A turn's forecast is reserved in the commit that claims it, so the turn needs no commit of its own for that.
CREATE FUNCTION outlast.reserve_forecast() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM outlast.reserve(NEW.run_id, NEW.name, NEW.attempt, 0, NEW.input->'forecast');
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER reserve_forecast AFTER INSERT OR UPDATE OF attempt ON outlast.tasks
DEFERRABLE INITIALLY DEFERRED FOR EACH ROW  -- deferred, so that it comes last in the lock order
WHEN (NEW.holder IS NOT NULL AND NEW.attempt <= NEW.max_attempts AND NEW.input->'forecast' IS NOT NULL)
EXECUTE FUNCTION outlast.reserve_forecast();

-- An answer, under the key of the run that got it, and gone with that run. With no payload, `task` is asking for it.
CREATE TABLE outlast.answers (
    key        bytea PRIMARY KEY,
    run_id     text COLLATE "C" NOT NULL REFERENCES outlast.runs ON DELETE CASCADE,
    task       text COLLATE "C",
    payload    bytea,
    stored_at  timestamptz NOT NULL DEFAULT outlast.now(),
    expires_at timestamptz
);
CREATE INDEX answers_of_a_run ON outlast.answers (run_id);
CREATE INDEX expiring_answers ON outlast.answers (expires_at) WHERE expires_at IS NOT NULL;

-- The answer, or else who is asking the model for it, which is the caller if nobody else is.
CREATE FUNCTION outlast.find_answer(wanted bytea, max_age interval, run text, task_name text)
RETURNS SETOF outlast.answers LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
BEGIN
    RETURN QUERY SELECT * FROM outlast.answers
    WHERE key = wanted AND payload IS NOT NULL AND (stored_at < outlast.now() - max_age) IS NOT TRUE;
    IF FOUND THEN RETURN; END IF;
    -- Under a lock, because the statement below must see the task of whoever got in just before it.
    PERFORM pg_advisory_xact_lock(hashtextextended(encode(wanted, 'hex'), 0));
    INSERT INTO outlast.answers AS old (key, run_id, task, expires_at)
    VALUES (wanted, run, task_name, outlast.now() + interval '1 day')
    ON CONFLICT (key) DO UPDATE SET run_id = run, task = task_name, payload = NULL, expires_at = excluded.expires_at
    WHERE CASE WHEN old.payload IS NOT NULL THEN old.stored_at < outlast.now() - max_age
          ELSE NOT EXISTS (SELECT FROM outlast.tasks t WHERE (t.run_id, t.name) = (old.run_id, old.task)) END;
    RETURN QUERY SELECT * FROM outlast.answers WHERE key = wanted;
END $$;

CREATE FUNCTION outlast.store_answer(what json) RETURNS void LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
BEGIN
    INSERT INTO outlast.answers (key, run_id, payload, expires_at)
    VALUES (decode(what->>'key', 'base64'), what->>'run_id', decode(what->>'payload', 'base64'),
            outlast.now() + (what->>'max_age')::float8 * interval '1 second')
    ON CONFLICT (key) DO UPDATE SET (run_id, task, payload, stored_at, expires_at)
        = (excluded.run_id, NULL, excluded.payload, excluded.stored_at, excluded.expires_at);
EXCEPTION WHEN OTHERS THEN  -- the turn's own result commits with it
    RAISE WARNING 'could not store an answer: %', SQLSTATE;
END $$;
