-- Tenants. A job holds a place for each child that it runs at once, and an agent with no op open one for what it holds.
ALTER TABLE outlast.runs ADD places integer NOT NULL DEFAULT 1;

CREATE FUNCTION outlast.places_taken(who text) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT (
        SELECT coalesce(sum(places), 0) FROM outlast.runs
        WHERE tenant = who AND workflow = 'loop' AND ended_at IS NULL AND purpose NOT IN ('draw', 'score')
    ) + (
        SELECT count(*) FROM outlast.agents a JOIN outlast.runs r ON id = run_id
        WHERE a.tenant = who AND a.status <> 'idle' AND coalesce(state->'held', state->'unfinished') IS NOT NULL
          AND (SELECT ended_at IS NULL FROM outlast.runs WHERE id = r.id || ':' || (r.state->'op'->>'name')) IS NOT TRUE
    )
$$;
CREATE INDEX busy_agents_of_a_tenant ON outlast.agents (tenant) WHERE status <> 'idle';

-- A start is let in if one more fits the minute. All its `starts` are then charged, so later ones wait for them.
CREATE FUNCTION outlast.admit(who text, adding int, starts int) RETURNS TABLE (reason text, most integer, seconds integer)
LANGUAGE plpgsql AS $$
DECLARE
    allowed record;
    empty timestamptz;
    minute CONSTANT interval := '1 minute';
BEGIN
    PERFORM outlast.lock_starts(who);
    IF EXISTS (SELECT FROM outlast.erasures WHERE tenant = who AND erased_at IS NULL AND run_id IS NULL) THEN
        RETURN QUERY SELECT 'erasing', 0, 60;
        RETURN;
    END IF;
    SELECT coalesce(own.open_runs, rest.open_runs) AS open_runs,
           coalesce(own.starts_per_minute, rest.starts_per_minute) AS rate INTO allowed
    FROM (SELECT) AS one
    LEFT JOIN outlast.limits own ON own.tenant = who LEFT JOIN outlast.limits rest ON rest.tenant = '';
    IF allowed.open_runs IS NOT NULL AND allowed.open_runs < adding + outlast.places_taken(who) THEN
        RETURN QUERY SELECT 'open_runs', allowed.open_runs, 5;
    ELSIF allowed.rate IS NOT NULL THEN
        INSERT INTO outlast.start_rates AS old VALUES (who, outlast.now() + starts * minute / allowed.rate)
        ON CONFLICT (tenant) DO UPDATE SET empty_at = greatest(old.empty_at, outlast.now()) + starts * minute / allowed.rate
        RETURNING empty_at - (starts - 1) * minute / allowed.rate INTO empty;
        IF empty > outlast.now() + minute + minute / allowed.rate / 2 THEN  -- the half absorbs rounding
            RETURN QUERY SELECT 'starts_per_minute', allowed.rate,
                                ceil(extract(epoch FROM empty - outlast.now() - minute))::int;
        END IF;
    END IF;
END $$;

DROP INDEX outlast.old_runs;
CREATE INDEX old_runs_with_no_tenant ON outlast.runs (ended_at) WHERE tenant IS NULL AND ended_at IS NOT NULL AND NOT retained;
