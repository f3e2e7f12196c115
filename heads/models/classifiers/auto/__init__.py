"""The default classifier. docs/auto.md explains how it works."""

from .ensemble import Auto

__all__ = ["Auto"]
