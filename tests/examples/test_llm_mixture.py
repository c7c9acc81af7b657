import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "llm_mixture.py"


def test_training_resumes_on_three_ranks_with_a_new_blend_and_no_early_repeat(tmp_path):
    pytest.importorskip("torch")
    run = subprocess.run(
        [sys.executable, EXAMPLE, "--steps", "30"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path)},
    )
    assert run.returncode == 0, run.stderr
    steps = re.findall(r"step +(\d+) on (\d) ranks: loss (\S+)", run.stdout)
    assert [(int(step), int(ranks)) for step, ranks, _ in steps] == [
        (step, 2 if step < 30 else 3) for step in range(0, 60, 10)
    ]
    assert max(float(loss) for _, _, loss in steps[3:]) < 0.7 * float(steps[0][2])

    counts = re.findall(r"^[12] +\w+ +(\d+) ", run.stdout, re.MULTILINE)
    assert list(map(int, counts)) == pytest.approx([576, 288, 96, 144, 96, 720], abs=3)
    passes = re.findall(r"^(python|c|prose) +(\S+) +(\d+)$", run.stdout, re.MULTILINE)
    assert [(name, float(times) > 1, int(early)) for name, times, early in passes] == [
        ("python", False, 0),
        ("c", False, 0),
        ("prose", True, 0),
    ]
