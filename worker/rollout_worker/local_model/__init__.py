"""The embedded model server: transformers on the CPU, behind vLLM's protocol, in a child process."""
