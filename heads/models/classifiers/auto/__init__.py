"""The default classifier. docs/auto.md tells how it works."""

from .ensemble import Auto

__all__ = ["Auto"]
