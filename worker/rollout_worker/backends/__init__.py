"""Calls to model servers: a file for each protocol, the transport, and routing with retries."""
