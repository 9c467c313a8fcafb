"""Check a value against a JSON Schema that a caller may have written, and so may have made slow."""

import json
import os
import re
import subprocess
import sys
from typing import Any

DEADLINE_SECONDS = 5
_MAY_BE_SLOW = re.compile(r'"(pattern|patternProperties|\$ref|\$dynamicRef|unevaluated\w+)"')


class TooSlow(Exception):
    def __str__(self) -> str:
        return f"checking against the schema took over {DEADLINE_SECONDS} s; simplify its patterns and references"


def misfit(schema: Any, value: Any, *, trusted: bool) -> dict[str, Any] | None:
    """The `path`, `json_path` and `message` of the fault that says most.

    A regular expression holds the GIL, so only a process of its own can be stopped.
    """
    if trusted or not _MAY_BE_SLOW.search(json.dumps(schema)):
        return _misfit(schema, value)
    command, environment = [sys.executable, "-P", __file__], {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            command,
            input=json.dumps([schema, value]),
            env=environment,
            timeout=DEADLINE_SECONDS,
            capture_output=True,
            text=True,
        )
    except subprocess.TimeoutExpired:
        raise TooSlow from None
    if done.returncode:
        raise ValueError(f"the schema cannot be used: {done.stderr.strip().rpartition(chr(10))[2]}")
    found: dict[str, Any] | None = json.loads(done.stdout)
    return found


def _misfit(schema: Any, value: Any) -> dict[str, Any] | None:
    from jsonschema import Draft202012Validator  # slow to import
    from jsonschema.exceptions import best_match
    from referencing import Registry

    error = best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(value))  # it fetches no `$ref`
    return {"path": [*error.absolute_path], "json_path": error.json_path, "message": error.message} if error else None


if __name__ == "__main__":
    json.dump(_misfit(*json.load(sys.stdin)), sys.stdout)
