"""The optional parts of the pipeline. Each is switched on by its section of the config."""
