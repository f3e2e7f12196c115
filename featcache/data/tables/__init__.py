"""The `Table` type, and the checks that turn a user's cells into one. This package imports pandas, but never torch."""
