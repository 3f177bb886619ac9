"""The keys of an MCP server."""

from rollout_worker.config.values import Section


class McpConfig(Section):
    @property
    def secrets(self) -> list[str]:
        return []
