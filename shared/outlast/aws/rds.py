"""A Postgres connection string from a secret, with the server's certificate verified unless the secret says not."""

import json
import os
import tempfile
from functools import cache
from pathlib import Path

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict, make_conninfo

# Lambda's Python runtimes are not promised to trust RDS's own authorities, so they come from where RDS publishes them.
TRUST_STORE = "https://truststore.pki.rds.amazonaws.com/{region}/{region}-bundle.pem"
_FIELDS = {"username": "user"} | {
    name: name for name in ("host", "port", "password", "dbname", "sslmode", "sslrootcert")
}


def conninfo_from(secret: str, host: str | None = None) -> str:
    """The secret is RDS's JSON, or a `postgresql://` URL."""
    try:
        if secret.startswith("{"):
            options = {_FIELDS[name]: value for name, value in json.loads(secret).items() if name in _FIELDS}
        else:
            options = conninfo_to_dict(secret)
        options["host"] = host or options["host"]
    except (ValueError, KeyError, ProgrammingError):  # their messages could quote the password
        raise ValueError("The database secret must be a postgresql:// URL, or JSON with `host` and the rest.") from None
    if options.setdefault("sslmode", "verify-full").startswith("verify") and "sslrootcert" not in options:
        # A proxy's certificate comes from a public authority.
        is_rds = options["host"].endswith(".rds.amazonaws.com") and ".proxy-" not in options["host"]
        options["sslrootcert"] = _rds_authorities() if is_rds else _public_authorities()
    return make_conninfo(**options)


def _public_authorities() -> str:
    import certifi

    return certifi.where()


@cache
def _rds_authorities() -> str:
    from urllib.request import urlopen

    with urlopen(TRUST_STORE.format(region=os.environ["AWS_REGION"]), timeout=10) as reply:
        path = Path(tempfile.mkdtemp(), "rds.pem")
        path.write_bytes(reply.read())
    return str(path)
