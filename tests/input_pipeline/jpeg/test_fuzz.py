import os
import subprocess
import sys
from pathlib import Path


def test_mutated_files_never_reach_out_of_bounds():
    # In its own process, since bounds checks must be on before anything compiles.
    command = [sys.executable, "-m", "tests.input_pipeline.jpeg.fuzz", "20000"]
    environment = os.environ | {"NUMBA_OPT": "1"}  # The least time to compile and run.
    result = subprocess.run(
        command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    counts = {
        cause: int(count)
        for count, cause in (line.split(" ", 1) for line in result.stdout.splitlines())
    }
    assert counts["read"] > 2000 and len(counts) >= 10
