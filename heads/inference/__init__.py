"""Predicting with a head from a stored run."""
