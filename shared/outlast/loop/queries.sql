-- name: read_manifest
SELECT body FROM outlast.manifest

-- name: publish_manifest
INSERT INTO outlast.manifest (body) VALUES (%(body)s)
ON CONFLICT (only_row) DO UPDATE SET body = excluded.body

-- name: spent_in_tree
SELECT coalesce(sum(input_tokens + output_tokens), 0)::bigint AS tokens, coalesce(sum(cost), 0)::bigint AS cost
FROM outlast.ledger WHERE outlast.in_tree(run_id, %(top)s)

-- name: read_passages
SELECT number, payload FROM outlast.passages WHERE owner = %(owner)s AND number = ANY (%(numbers)s::bigint[])
