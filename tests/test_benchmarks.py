"""The benchmarks run, and count what they say. No time is asserted."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.skipif(sys.platform == "win32", reason="peak memory needs POSIX")
def test_the_table_has_a_row_for_each_feature_asked_for():
    command = [sys.executable, FOLDER / "everything.py", "^(import|inspect)", "--size", "small"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    header, _, *rows = (line.split("|") for line in printed.splitlines() if line.startswith("|"))
    assert [row[1].strip() for row in rows] == ["import", "inspect"]
    assert all(len(row) == len(header) and row[4].endswith("MB ") for row in rows)


def test_the_arithmetic_of_a_layer_is_its_three_products(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    from arithmetic import Tally

    layer, inputs = torch.nn.Linear(5, 7), torch.randn(3, 5, requires_grad=True)
    with Tally() as tally:
        layer(inputs).relu().sum().backward()
    assert tally.operations == {(torch.device("cpu"), torch.float32): 3 * 2 * 3 * 5 * 7}


def test_every_case_calls_functions_that_exist():
    calls = set(re.findall(r"\b(plain|stock|inputs|ablation|arithmetic)\.(\w+)\(", (FOLDER / "cases.py").read_text()))
    assert len(calls) > 15
    assert [call for call in calls if f"def {call[1]}(" not in (FOLDER / f"{call[0]}.py").read_text()] == []
