"""Users' tables, folders and public data sets, read into one table type. Imports pandas, never torch."""

from featcache.tables.describing import describe_table
from featcache.tables.reading import read_table
from featcache.tables.splits import assign_folds, assign_splits, hold_out, splits_to_keep
from featcache.tables.table import COLUMNS, Table
from featcache.tables.writing import write_musti, write_table

__all__ = [
    "COLUMNS",
    "Table",
    "assign_folds",
    "assign_splits",
    "describe_table",
    "hold_out",
    "read_table",
    "splits_to_keep",
    "write_musti",
    "write_table",
]
