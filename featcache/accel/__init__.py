"""Faster ways to compute what plain torch computes. All use of private torch API is in this package."""
