-- name: matching
-- Those that nothing had followed on their thread by the run numbered `before`. With no `limit`, all of them.
SELECT id, number FROM outlast.runs r
WHERE workflow = 'loop' AND purpose = 'agent' AND status = %(status)s AND number > %(after)s AND number < %(before)s
  AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s) AND (%(kind)s::text IS NULL OR kind = %(kind)s)
  AND (%(failure)s::text IS NULL OR failure = %(failure)s) AND (%(stop)s::text IS NULL OR stop = %(stop)s)
  AND (%(since)s::timestamptz IS NULL OR ended_at >= %(since)s) AND ended_at <= %(until)s AND NOT superseded
  AND CASE WHEN parent IS NULL THEN NOT EXISTS (
      SELECT FROM outlast.runs
      WHERE (thread_id, coalesce(tenant, ''), thread_position) = (r.thread_id, coalesce(r.tenant, ''), r.thread_position + 1)
        AND number < %(before)s
  ) ELSE EXISTS (SELECT FROM outlast.runs WHERE id = r.parent AND id || ':' || (state->'kept'->>'transcript') = r.id) END
ORDER BY number LIMIT %(limit)s
