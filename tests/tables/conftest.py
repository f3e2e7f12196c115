import pytest

from featcache.data.readers.reading import read_table


@pytest.fixture
def write(tmp_path):
    """Write a file below the test's folder, byte for byte."""

    def write(name, content="", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(encoding))
        return path

    return write


@pytest.fixture
def read(write):
    """Read text as a CSV file."""
    return lambda text, **options: read_table(write("table.csv", text), **options)


@pytest.fixture
def tree(write, tmp_path):
    """Write empty files by name, and others from a mapping of names to texts. Return the test's folder."""

    def tree(*names, **texts):
        for name, text in (dict.fromkeys(names, "") | texts).items():
            write(name, text)
        return tmp_path

    return tree
