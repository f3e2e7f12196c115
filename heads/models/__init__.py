"""The heads themselves: classifiers and matchers. `registry.py`, one folder up, names them."""
