"""The engine's statements, and the one way that it writes a json column."""

import json

from outlast.engine.database import load_queries

SQL = load_queries("outlast.engine")

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
