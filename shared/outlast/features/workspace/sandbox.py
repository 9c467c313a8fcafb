"""A tool that runs the model's Python in Monty: no network, no files but the workspace's, and limits on the rest."""

import shutil
from pathlib import Path, PurePosixPath

from pydantic_ai import Tool
from pydantic_ai.exceptions import ToolFailed

from outlast.features.workspace import Workspace, WorkspaceOptions
from outlast.features.workspace.snapshots import paths_in
from outlast.loop.context import current_call
from outlast.loop.step import CURRENT_STEP

MOUNT = "/workspace"
MAX_FILE_OPERATIONS = 50_000
MAX_PRINTED_BYTES = 1024 * 1024


def run_python(code: str, outputs: list[str] | None = None) -> str:
    """Run a Python script in a sandbox, and get what it prints and its last expression's value.

    It has a subset of Python and of the standard library, and no network. The working folder holds your files.
    Edits and deletions of them are kept.

    Args:
        code: The script.
        outputs: The paths of the new or moved files to keep. Any others are dropped.
    """
    import pydantic_monty as monty  # an extra

    options, folder = CURRENT_STEP.get().options(WorkspaceOptions), current_call().workspace
    assert options.sandbox
    assert folder
    seconds, caps = options.sandbox.timeout, options.workspace or Workspace()
    limits = monty.ResourceLimits(
        max_feed_duration_secs=seconds,
        max_total_sleep_secs=seconds,
        max_memory=options.sandbox.max_memory_bytes,
        max_suspensions=MAX_FILE_OPERATIONS,
    )
    # In a Lambda layer, the program is beside the package and not on the path.
    program = shutil.which("monty", path=Path(monty.__file__).parents[1] / "bin")
    keep = {*paths_in(folder), *(folder / _inside(path) for path in outputs or ())}
    printed = monty.CollectString(MAX_PRINTED_BYTES)
    try:
        with (
            monty.Monty(binary_path=program, max_processes=1, request_timeout=seconds + 5) as pool,
            monty.MountDir(
                host_path=folder, virtual_path=MOUNT, mode="read-write", write_bytes_limit=caps.max_bytes + 1
            ) as mount,
            pool.checkout(limits=limits) as session,
        ):
            value = session.feed_run(code, mount=mount, print_callback=printed)
    except monty.MontyError as error:
        told = error.display() if isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError) else str(error)
        raise ToolFailed(f"The script failed, and no file was changed.\n{told}\n{printed.output}".strip()) from None
    dropped = [path for path in paths_in(folder) if path not in keep]
    for path in dropped:
        path.unlink()
    notice = f"[{len(dropped)} new files were dropped, because `outputs` does not name them]" if dropped else ""
    return "\n".join(filter(None, [printed.output.rstrip("\n"), "" if value is None else repr(value), notice]))


def _inside(path: str) -> PurePosixPath:
    whole = PurePosixPath(MOUNT, path)
    if ".." in whole.parts or not whole.is_relative_to(MOUNT):
        raise ToolFailed(f"Not run: an output must be a path inside {MOUNT}.")
    return whole.relative_to(MOUNT)


TOOL = Tool(run_python, metadata={"effect": "internal", "uses_workspace": True})
