-- Reads that must not grow with the tables. An ordinary run writes to neither index.
CREATE INDEX runs_by_purpose ON outlast.runs (purpose, number) WHERE purpose <> 'agent';
CREATE INDEX audit_by_action ON outlast.audit (action, id);

-- A plan that is kept suits the average agent or tenant, and reads all the rows of a large one.
ALTER FUNCTION outlast.finish_messages SET plan_cache_mode = force_custom_plan;
ALTER FUNCTION outlast.forget_memory SET plan_cache_mode = force_custom_plan;
ALTER FUNCTION outlast.delete_runs SET plan_cache_mode = force_custom_plan;

-- A function that is given a run's id takes all its text in that collation, which these tables' keys are not in.
CREATE OR REPLACE FUNCTION outlast.budgets_of(who text)
RETURNS TABLE (tenant text, per text, tokens bigint, cost bigint, spent_tokens bigint, spent_cost bigint)
LANGUAGE sql STABLE AS $$
    SELECT DISTINCT ON (b.per) b.tenant, b.per, b.tokens, b.cost, coalesce(s.tokens, 0), coalesce(s.cost, 0)
    FROM outlast.budgets b
    LEFT JOIN outlast.spending s
        ON (s.tenant, s.per, s.since) = (who COLLATE "default", b.per, date_trunc(nullif(b.per, 'run'), outlast.now(), 'UTC'))
    WHERE b.tenant IN (who COLLATE "default", '') AND (b.per = 'run' OR who IS NOT NULL)
    ORDER BY b.per, b.tenant DESC
$$;

-- Where the ledger reaches a time. It bisects, because each request to a model would have to write an index twice.
CREATE FUNCTION outlast.ledger_id_at(wanted timestamptz) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    low bigint := 0;
    high bigint := (SELECT coalesce(max(id), 0) + 1 FROM outlast.ledger);
    middle bigint;
BEGIN
    WHILE low < high LOOP
        middle := (low + high) / 2;
        IF (SELECT at < wanted FROM outlast.ledger WHERE id >= middle ORDER BY id LIMIT 1) THEN
            low := middle + 1;
        ELSE
            high := middle;
        END IF;
    END LOOP;
    RETURN low;
END $$;
