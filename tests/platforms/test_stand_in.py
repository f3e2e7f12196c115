"""Runs `on_device.py` with the stand-in device, which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

HERE = Path(__file__).parent


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this release of torch cannot define a device in Python",
)
def test_the_device_code_gives_the_cpus_results(tmp_path):
    options = ["-p", "tests.platforms.stand_in_device", "-p", "no:cacheprovider", "--basetemp", tmp_path, "--tb=short"]
    command = [sys.executable, "-m", "pytest", *options, HERE / "on_device.py"]
    variables = os.environ | {
        "OMP_NUM_THREADS": "1"
    }  # with more, the CPU's runs would fork a process that has a device
    assert subprocess.run(command, cwd=HERE.parents[1], env=variables).returncode == 0
