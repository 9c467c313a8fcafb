"""An MCP server that journals what happens to it. As a script it serves stdio, and takes the journal's path."""

import os
import sys
from pathlib import Path

from fastmcp import Context, FastMCP
from fastmcp.server.dependencies import get_http_headers
from fastmcp.utilities.types import Image

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


class Journal:
    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def add(self, kind, value):
        with self.path.open("a") as file:
            file.write(f"{kind} {value}\n")

    def __getitem__(self, kind):
        return [line.split(" ", 1)[1] for line in self.path.read_text().splitlines() if line.startswith(f"{kind} ")]


def server(journal):
    mcp = FastMCP("notes")

    @mcp.tool(annotations={"readOnlyHint": True})
    def read() -> str:
        return ",".join(journal["wrote"])

    @mcp.tool
    def write(text: str) -> str:
        journal.add("wrote", text)
        return "written"

    @mcp.tool(annotations={"readOnlyHint": False, "idempotentHint": True})
    def touch() -> str:
        return "touched"

    @mcp.tool
    def picture() -> Image:
        return Image(data=PNG, format="png")

    @mcp.tool
    def token() -> str:
        return get_http_headers().get("x-token", "")

    @mcp.tool
    async def swap(text: str, ctx: Context) -> str:
        """What this session was last told."""
        earlier = await ctx.get_state("text")
        await ctx.set_state("text", text)
        return earlier or "nothing"

    @mcp.tool
    def process() -> int:
        return os.getpid()

    @mcp.tool
    def write_and_die(text: str) -> str:
        journal.add("wrote", text)
        os._exit(1)

    return mcp


if __name__ == "__main__":
    journal = Journal(sys.argv[1])
    journal.add("started", os.getpid())
    server(journal).run(show_banner=False, log_level="ERROR")
