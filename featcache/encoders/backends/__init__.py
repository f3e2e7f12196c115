"""A module for each library that models come from. Each is imported only when a model of its kind is asked for."""
