"""A cache's rows as the tensors that a head learns from."""
