"""The config keys of the task feed and its curriculum."""

from rollout_worker.config.values import ConfigPath, Section


class TaskFileConfig(Section):
    path: ConfigPath


class FeedConfig(Section):
    pass


class CurriculumConfig(Section):
    pass
