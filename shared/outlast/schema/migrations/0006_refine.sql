-- What operators set for a kind of agent with no deploy: its policies, and the overlay that is active.

CREATE TABLE outlast.kinds (
    kind     text PRIMARY KEY,
    active   integer,                    -- NULL is the bare profile
    previous integer,
    moves    integer NOT NULL DEFAULT 0  -- of `active`, so that a move away and back still shows
);

CREATE TABLE outlast.policies (
    kind     text NOT NULL,
    name     text NOT NULL,
    revision integer NOT NULL DEFAULT 0,
    body     json NOT NULL DEFAULT '{}',
    PRIMARY KEY (kind, name)
);

CREATE TABLE outlast.overlays (
    kind     text NOT NULL REFERENCES outlast.kinds,
    version  integer NOT NULL,
    at       timestamptz NOT NULL DEFAULT outlast.now(),
    author   text NOT NULL,   -- a key's id, `refine:<run>` or `auto:<run>`
    digest   text NOT NULL,
    payload  bytea NOT NULL,  -- under the deployment's key
    held_for text,            -- why a refine run did not adopt it by itself
    adopted  boolean NOT NULL DEFAULT false,
    PRIMARY KEY (kind, version)
);
CREATE INDEX audit_of_a_kind ON outlast.audit ((details->>'kind'), id) WHERE details->>'kind' IS NOT NULL;
