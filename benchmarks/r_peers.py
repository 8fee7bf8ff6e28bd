"""Peers written in R, which run through `Rscript` and are timed inside it."""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import TIMING_SECONDS, Implementation, MissingPeerError

MISSING_PACKAGE_STATUS = 3
SCRIPT = """
if (!requireNamespace("{package}", quietly = TRUE)) quit(status = {no_package})
load_input <- function(name, rows) {{
  drop(matrix(readBin(name, "double", file.size(name) / 8), rows, byrow = TRUE))
}}
{inputs}
times <- c()
while (sum(times) < {seconds} && length(times) < 5) {{
  start <- Sys.time()
  answer <- {expression}
  times <- c(times, as.double(Sys.time() - start, units = "secs"))
}}
writeBin(as.double(c(median(times), NROW(answer), t(answer))), "answer")
"""


def make_implementation(package: str, call: str, names: tuple[str, ...] = ("x",)) -> Implementation:
    """The peer that evaluates `package::call`, with the job's arguments bound to `names`.

    An argument of one column arrives as a vector. The answer comes back as a matrix. Starting R,
    loading the package and passing the data are not timed.
    """
    name = f"R {package}::{call.partition('(')[0]}"
    return Implementation(
        name, __name__, partial(_run_script, package, call, names), is_self_timed=True
    )


def _run_script(package, call, names, *arrays):
    if shutil.which("Rscript") is None:
        raise MissingPeerError
    with tempfile.TemporaryDirectory() as temporary:
        working_directory, inputs = Path(temporary), []
        for name, array in zip(names, map(np.atleast_1d, arrays), strict=True):
            array.astype(np.float64).tofile(working_directory / name)
            inputs.append(f'{name} <- load_input("{name}", {len(array)})')
        script = SCRIPT.format(
            package=package,
            no_package=MISSING_PACKAGE_STATUS,
            inputs="\n".join(inputs),
            seconds=TIMING_SECONDS,
            expression=f"{package}::{call}",
        )
        (working_directory / "job.R").write_text(script)
        process = subprocess.run(
            ["Rscript", "job.R"], cwd=working_directory, capture_output=True, check=False
        )
        if process.returncode == MISSING_PACKAGE_STATUS:
            raise MissingPeerError
        process.check_returncode()
        output = np.fromfile(working_directory / "answer")
    return float(output[0]), output[2:].reshape(int(output[1]), -1)
