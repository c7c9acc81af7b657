import json
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "batch_inference.py"


def test_batch_inference_has_every_result_once_after_a_kill(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLE, tmp_path], text=True)
    assert "rank 2 of 3 committed 64, then was killed\n731 done, 269 to do" in output
    results = [
        json.loads(line)
        for path in tmp_path.glob("*/results-*.jsonl")
        for line in path.read_text().splitlines()
    ]
    assert sorted((r["index"], r["score"]) for r in results) == [
        (i, i * i % 97) for i in range(1000)
    ]
