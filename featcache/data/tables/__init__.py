"""The one table type, and the checks that turn a user's cells into it. Imports pandas, never torch."""
