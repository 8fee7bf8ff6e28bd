import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_python(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_library_sets_no_flag_and_needs_no_test_dependency():
    run_python(
        "-c",
        "import sys, jax, optax\n"
        "flags = dict(jax.config.values)\n"
        "sys.modules.update(pandas=None, polars=None, scipy=None)\n"
        "import jaxkde\n"
        "assert jax.config.values == flags\n",
    )


def test_demo_prints_the_old_faithful_optimum():
    output = run_python("-m", "examples.demo")
    assert "CONVERGED" in output
    assert "4.1866" in output


def test_importing_touches_no_device_and_no_extra():
    run_python(
        "-c",
        "import sys, jax, jaxkde\n"
        "jax.config.update('jax_num_cpu_devices', 2)  # Raises once a backend has started.\n"
        "assert not {'matplotlib', 'sklearn', 'tqdm', 'pandas', 'numpyro'} & set(sys.modules)\n",
    )


def test_a_missing_extra_names_the_command():
    printed = run_python(
        "-c",
        "import sys, jaxkde as jk\n"
        "sys.modules.update(matplotlib=None, sklearn=None, tqdm=None, numpyro=None)\n"
        "with_bar = 'jk.select_bandwidth(jk.kde([1], 1), progress=True)'\n"
        "for use in 'jk.plot', 'jk.sklearn', with_bar, 'jk.kde([1], 1).to_numpyro()':\n"
        "    try: eval(use)\n"
        "    except ImportError as error: print(error)\n",
    )
    for extra in ("plot", "sklearn", "progress", "numpyro"):
        assert f'pip install "jaxkde[{extra}]"' in printed
