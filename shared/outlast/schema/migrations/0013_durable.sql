-- Durable code. The fence of a checkpoint, which keeps its task. The run is locked first, as in any change.
CREATE FUNCTION outlast.holds(run text, task text, held int) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM outlast.runs WHERE id = run FOR NO KEY UPDATE;
    PERFORM FROM outlast.tasks WHERE run_id = run AND name = task AND attempt = held FOR SHARE;
    RETURN FOUND;
END $$;

CREATE FUNCTION outlast.withdraw_wait(what json) RETURNS void LANGUAGE sql AS $$
    DELETE FROM outlast.tasks WHERE run_id = what->>'run_id' AND name = what->>'signal';
    UPDATE outlast.waits SET closed_by = (what->>'by')::int
    WHERE run_id = what->>'run_id' AND signal = what->>'signal' AND closed_by IS NULL;
$$;

CREATE FUNCTION outlast.stall(what json) RETURNS void LANGUAGE sql
AS $$ UPDATE outlast.runs SET stalled_at = outlast.now() WHERE id = what->>'run_id' AND ended_at IS NULL $$;
