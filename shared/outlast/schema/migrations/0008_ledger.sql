-- Replace reservations with what was used, even those that were given up for lost. One with no status was never sent.
CREATE OR REPLACE FUNCTION outlast.settle(what json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    step outlast.ledger := json_populate_record(NULL::outlast.ledger, what);
    used outlast.ledger;
BEGIN
    -- Before the rows, as an erasure takes it.
    PERFORM outlast.lock_spending(tenant) FROM outlast.ledger
    WHERE (run_id, task, attempt) = (step.run_id, step.task, step.attempt) AND tenant IS NOT NULL LIMIT 1;
    FOR used IN SELECT * FROM json_populate_recordset(NULL::outlast.ledger, what->'requests') LOOP
        IF used.status IS NULL THEN
            DELETE FROM outlast.ledger
            WHERE (run_id, task, attempt, number) = (step.run_id, step.task, step.attempt, used.number);
        ELSE
            UPDATE outlast.ledger
            SET (status, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost, latency_ms) = (
                used.status, used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens,
                used.cost, used.latency_ms
            )
            WHERE (run_id, task, attempt, number) = (step.run_id, step.task, step.attempt, used.number);
        END IF;
    END LOOP;
END $$;

-- As before, but for a run that has been deleted.
CREATE OR REPLACE FUNCTION outlast.reserve(run text, task_name text, task_attempt int, request int, wanted json)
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
    IF NOT FOUND THEN  -- its erasure takes the tenant's lock before the row that is deleted below, and so must we
        SELECT tenant, kind INTO owner FROM outlast.ledger WHERE run_id = run LIMIT 1;
    END IF;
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
