"""Finds the groups of rows that are not independent, and makes splits and folds that keep each group together."""
