"""Record what a release promises: `python -m tests.promises.record`, on the commit that is released."""

import hashlib
import sys
from contextlib import ExitStack
from importlib.metadata import version

from outlast import Harness, temporary_deployment
from tests.promises import facts, surface
from tests.promises.error_cases import errors
from tests.promises.run_cases import runs
from tests.promises.stack import stack


def today():
    found = surface.cli() | surface.stored() | stack()
    with ExitStack() as deployments:

        def deploy(harness, **options):
            return deployments.enter_context(temporary_deployment(harness, **options))

        deployment = deploy(Harness())
        found |= surface.python(deployment) | surface.http(deployment)
        for provoke in (errors, runs):
            gave, more = provoke(deploy)
            if wrong := facts.unexpected(gave):
                sys.exit("\n".join(wrong))
            found |= more
    return found


def record(path):
    if path.exists():
        sys.exit(f"{path.name} is a release's record, and is never rewritten. A new release needs a new version.")
    text = facts.as_text(today())
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    print(f'Add to PINNED in test_releases.py: "{path.name}": "{hashlib.sha256(path.read_bytes()).hexdigest()}"')


if __name__ == "__main__":
    record(facts.RELEASES / f"{version('outlast')}.txt")
