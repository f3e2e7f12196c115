"""The tasks, by the name that `--task` takes. Both extraction and training use them, so they need no torch."""

from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from featcache.errors import unknown
from featcache.tasks.matching import Matching
from featcache.tasks.multi_label import MultiLabel
from featcache.tasks.retrieval import Retrieval
from featcache.tasks.single_label import SingleLabel
from featcache.tasks.task import Metric, Task

__all__ = ["TASKS", "Metric", "StoredTask", "Task", "task_named"]

TASKS: dict[str, Task] = {
    task: task for task in (SingleLabel("single"), MultiLabel("multi"), Matching("pairs"), Retrieval("retrieval"))
}


def task_named(name: object) -> Task:
    if str(name) not in TASKS:
        raise unknown("task", str(name), TASKS)
    return TASKS[str(name)]


StoredTask = Annotated[Task, PlainValidator(task_named), PlainSerializer(str)]
"""A task as a field of a JSON file."""
