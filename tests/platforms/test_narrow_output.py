"""Output in an encoding that lacks some characters, as it is on Windows when it is redirected."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_a_name_that_the_encoding_lacks_is_printed_with_escapes(imported, encoding):
    imported(20, classes=("猫", "café"))
    command, variables = [sys.executable, "-m", "featcache", "inspect", "cache"], {"PYTHONIOENCODING": encoding}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert rb"\u732b" in done.stdout
    assert "café".encode(encoding, "backslashreplace") in done.stdout
