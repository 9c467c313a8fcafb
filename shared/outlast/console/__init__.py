"""The web console. It is a client of the HTTP API, so it can do what its key can, and no more."""
