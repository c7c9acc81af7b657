import subprocess
import sys

import pytest

COMMANDS = ["drill", "plan", "quality", "state show", "state check", "state merge"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_an_example_and_json(run, command):
    text = run(f"{command} --help")
    assert f"\n    redeal {command}" in text
    assert "--json" in text


def test_the_module_runs_and_draws_no_progress_into_a_pipe():
    options = ["--size=9", "--batch=3", "--shuffle=none", "--find=4"]
    command = [sys.executable, "-m", "redeal", "plan", *options]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "Index 4 is at position 4 of epoch 0: step 1, rank 0.\n"
    assert result.stderr == ""
