"""Fitting a head: the one training loop, and the reuse of finished stages."""
