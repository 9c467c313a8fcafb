-- name: matching
-- Those that nothing had followed on their thread by the run numbered `before`. With no `limit`, all of them.
SELECT id, number FROM outlast.runs r
WHERE workflow = 'loop' AND purpose = 'agent' AND status = %(status)s AND number > %(after)s AND number < %(before)s
  AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s) AND (%(kind)s::text IS NULL OR kind = %(kind)s)
  AND (%(failure)s::text IS NULL OR failure = %(failure)s) AND (%(stop)s::text IS NULL OR stop = %(stop)s)
  AND (%(since)s::timestamptz IS NULL OR ended_at >= %(since)s) AND ended_at <= %(until)s AND NOT superseded
  -- Not EXISTS, for which the planner may hash the whole table. The order keeps it from reading the whole thread.
  AND CASE WHEN parent IS NULL THEN (
      SELECT thread_position = r.thread_position + 1 AND number < %(before)s FROM outlast.runs
      WHERE (thread_id, coalesce(tenant, '')) = (r.thread_id, coalesce(r.tenant, '')) AND thread_position > r.thread_position
      ORDER BY thread_position LIMIT 1
  ) IS NOT TRUE ELSE (SELECT id || ':' || (state->'kept'->>'transcript') = r.id FROM outlast.runs WHERE id = r.parent) END
ORDER BY number LIMIT %(limit)s
