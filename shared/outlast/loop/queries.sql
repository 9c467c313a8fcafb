-- name: read_manifest
SELECT body FROM outlast.manifest

-- name: publish_manifest
INSERT INTO outlast.manifest (body) VALUES (%(body)s)
ON CONFLICT (only_row) DO UPDATE SET body = excluded.body
