"""Which minors of Pydantic AI are tested, and what happens on another. It imports none, since that may fail."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata

TESTED = ("2.81", "2.82", "2.84")  # minors.mk names the same
TESTED_HARNESS = ("0.36", "0.81")
_MAX_CAUSE_CHARS = 250  # CloudFormation shows only so much of a reason


class UnsupportedVersion(ImportError):
    pass


@contextmanager
def blaming_an_untested_version() -> Iterator[None]:
    """For a block that runs only Outlast's code, such as its imports."""
    try:
        yield
    except UnsupportedVersion:
        raise
    except Exception as error:
        if not (version := _untested_version()):
            raise
        cause = f"{type(error).__name__}: {error}"[:_MAX_CAUSE_CHARS]
        raise UnsupportedVersion(
            f"Outlast does not work with Pydantic AI {version}. Require `pydantic-ai-slim=={TESTED[-1]}.*`"
            f" or another tested minor ({', '.join(TESTED[:-1])}), or upgrade Outlast. The cause: {cause}"
        ) from error


@cache
def is_tested() -> bool:
    return _untested_version() is None


def check_version() -> str | None:
    """A note for the user if a version is untested. Raises `UnsupportedVersion` if the self-check then fails."""
    notes = []
    if version := _untested_version():
        with blaming_an_untested_version():
            from outlast.bridge.self_check import compare_with_agent_run

            compare_with_agent_run()
        notes.append(
            f"Outlast is tested with Pydantic AI {', '.join(TESTED)}, not {version}."
            " A quick self-check against `agent.run` passed, so it carries on."
        )
    if version := _untested_version("pydantic-ai-harness", TESTED_HARNESS):
        notes.append(
            f"Outlast is tested with pydantic-ai-harness {', '.join(TESTED_HARNESS)}, not {version}."
            " Any state that its capabilities have gained is lost between steps."
        )
    return " ".join(notes) or None


def _untested_version(package: str = "pydantic-ai-slim", tested: tuple[str, ...] = TESTED) -> str | None:
    version = next((each.version for each in metadata.distributions(name=package)), None)
    return None if version is None or ".".join(version.split(".")[:2]) in tested else version
