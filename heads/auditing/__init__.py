"""`audit`: wrong labels, near copies, outliers, and what to label next. docs/audit.md explains the method."""

from .auditor import audit

__all__ = ["audit"]
