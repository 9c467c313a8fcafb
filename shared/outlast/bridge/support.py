"""Which minors of Pydantic AI are tested, and what happens on another. It imports none, since that may fail."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

TESTED = ("2.81", "2.82", "2.84")  # minors.mk names the same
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


def check_version() -> str | None:
    """On an untested minor, a note for the user if the self-check passes, and `UnsupportedVersion` if not."""
    if not (version := _untested_version()):
        return None
    with blaming_an_untested_version():
        from outlast.bridge.self_check import compare_with_agent_run

        compare_with_agent_run()
    return (
        f"Outlast is tested with Pydantic AI {', '.join(TESTED)}, not {version}."
        " A quick self-check against `agent.run` passed, so it carries on."
    )


def _untested_version() -> str | None:
    version = metadata.version("pydantic-ai-slim")
    return None if ".".join(version.split(".")[:2]) in TESTED else version
