"""The default classifier. docs/auto.md tells how it works."""

from featcache.heads.classifiers.auto.head import Auto

__all__ = ["Auto"]
