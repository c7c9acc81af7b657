import re
import subprocess
import sys

from examples import demo


def test_training_killed_on_2_ranks_and_resumed_on_3_is_the_uninterrupted_run():
    result = subprocess.run([sys.executable, demo.__file__], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    ours, *stock = re.findall(r"│ (\d+) +│ (\d+) +│ (\d+) +│", result.stdout)
    assert ours == ("0", "0", "0")
    assert len(stock) == 2
    assert all(int(lost) + int(repeated) > 0 for lost, repeated, _ in stock)
    assert float(re.search(r"([\d.]+)% resumed", result.stdout)[1]) > 85


def test_the_report_counts_each_kind_of_damage():
    reference = [(0, [1, 2]), (0, [3, 4]), (1, [4, 3])]
    assert demo.compare(reference, reference) == (0, 0, 0)
    assert demo.compare(reference, [(0, [1, 2]), (0, [1, 4]), (1, [3, 4])]) == (1, 1, 2)
    assert demo.compare(reference, reference[:2]) == (2, 0, 1)
