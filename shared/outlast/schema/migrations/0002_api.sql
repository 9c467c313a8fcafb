CREATE TABLE outlast.api_keys (
    id         text COLLATE "C" PRIMARY KEY,
    digest     bytea NOT NULL UNIQUE,  -- SHA-256; the key itself is never stored
    name       text NOT NULL,
    role       text NOT NULL CONSTRAINT known_role CHECK (role IN ('reader', 'caller', 'approver', 'operator')),
    tenant     text,                   -- NULL reaches every tenant
    created_at timestamptz NOT NULL DEFAULT outlast.now(),
    revoked_at timestamptz
);

-- What the deployed harness offers: all that the api knows of the user's code.
CREATE TABLE outlast.manifest (
    only_row boolean PRIMARY KEY DEFAULT true CONSTRAINT one_manifest CHECK (only_row),
    body     json NOT NULL
);
