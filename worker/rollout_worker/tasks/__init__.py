"""Reading task files."""

from rollout_worker.tasks.task_file import Task, TaskFile

__all__ = ["Task", "TaskFile"]
