"""Configuration for the tests and for the examples in docstrings."""

import gc
import os
import re
import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers fill the cores, so more threads only spin.
    os.environ.setdefault("PJRT_NPROC", "1")
plt.switch_backend("agg")
gc.set_threshold(100_000)  # Compiled code leaves millions of objects for the collector to visit.

# Linux allows a process 65,530 memory mappings, and one compiled search holds a thousand.
MAX_MAPPING_COUNT, MAPPINGS_PATH = 35_000, Path("/proc/self/maps")
# A shorter test has compiled too little to justify counting the mappings.
MIN_COMPILE_SECONDS = 0.1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        cases = item.get_closest_marker("slow_cases")
        if cases and re.search(cases.args[0], item.callspec.id):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(autouse=True)
def release_compiled_code():
    start = time.perf_counter()
    yield
    if time.perf_counter() - start < MIN_COMPILE_SECONDS or not MAPPINGS_PATH.exists():
        return
    if MAPPINGS_PATH.read_bytes().count(b"\n") > MAX_MAPPING_COUNT:
        jax.clear_caches()
        gc.collect()
