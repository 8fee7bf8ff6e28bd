"""Peers that cannot be installed beside jaxkde, which are timed in an environment of their own."""

import contextlib
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / ".venv-older" / "bin" / "python"
MODULES = ("fastlpr", "hbw", "kerneljax")


def run_function(*function_and_args: Any) -> Any:
    """Return `function(*args)` as that environment computes it. Neither may import jaxkde."""
    job = pickle.dumps(function_and_args)
    command = [PYTHON, "-m", __name__]
    process = subprocess.run(command, input=job, stdout=subprocess.PIPE, cwd=ROOT, check=True)
    return pickle.loads(process.stdout)


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        function, *args = pickle.load(sys.stdin.buffer)
        output = function(*args)
    pickle.dump(output, sys.stdout.buffer)
