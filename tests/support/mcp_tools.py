"""An MCP server on the official SDK, 1.x or 2.x: over stdio, or over HTTP if it is given a port."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

PORT = int(sys.argv[1]) if len(sys.argv) > 1 else None

try:
    from mcp.server.mcpserver import Context, Image, MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server, settings = MCPServer("tools", log_level="ERROR"), {"port": PORT}
except ImportError:
    from mcp.server.fastmcp import Context, FastMCP, Image
    from mcp.server.fastmcp.exceptions import ToolError

    server, settings = FastMCP("tools", log_level="ERROR", port=PORT or 0), {}
gathered = asyncio.Barrier(16)


@server.tool()
async def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


@server.tool()
async def refuse() -> str:
    raise ToolError("not today")


@server.tool(structured_output=False)
async def show(size: int):
    return ["x" * size, Image(data=b"png", format="png")]


@server.tool()
async def gather() -> str:
    await gathered.wait()
    return "all here"


@server.tool()
async def wait() -> str:
    """Never returns. Its files say that it has begun, and that it was cancelled."""
    Path("waiting").touch()
    try:
        await asyncio.Event().wait()
    finally:
        Path("cancelled").touch()


@server.tool()
async def jam() -> str:
    """Blocks the whole server, which then minds neither the end of its input nor SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"])
    Path("jammed.tmp").write_text(json.dumps([os.getpid(), child.pid]))
    Path("jammed.tmp").rename("jammed")
    time.sleep(600)


@server.tool()
async def about(context: Context) -> str:
    request = context.request_context.request
    key = request and request.headers.get("authorization")
    return json.dumps({"pid": os.getpid(), "environ": dict(os.environ), "authorization": key})


server.run("streamable-http", **settings) if PORT else server.run()
