"""Each image has any number of labels, and each label is a yes-or-no question of its own."""

from featcache.tasks.task import Task


class MultiLabel(Task):
    long_name, family = "multi-label", "multi"
    metrics, binary_at = ("map", "macro-f1"), 1
