"""Metrics, thresholds and intervals. They need no torch, so that a run can be read without it."""
