import ast
import inspect
import json
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

from docs import make_api

ROOT = Path(__file__).resolve().parents[2]
FENCED_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
MANUAL_PAGES = sorted(ROOT.glob("docs/**/*.md"))
# The `pycon` blocks of the migration page and the API reference run as doctests.
EXAMPLE_PAGES = [path for path in MANUAL_PAGES if PYTHON_BLOCK.search(path.read_text("utf-8"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tqdm.TqdmWarning")
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_stores_its_figures(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    with plt.rc_context():
        exec("\n".join("".join(cell["source"]) for cell in cells), {})
    stored = ["image/png" in out.get("data", {}) for cell in cells for out in cell["outputs"]]
    assert sum(stored) == len(plt.get_fignums()) > 0


def assert_matches_comment(value, line):
    """Compare `value` with the numbers after `# ≈` in `line`, to the digits that they show."""
    if not (comment := line.partition("# ≈ ")[2]):
        return
    actual_values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(value)])
    for actual, expected in zip(actual_values, comment.split(", "), strict=True):
        assert round(float(actual), len(expected.partition(".")[2])) == float(expected), line


def run_page(path):
    """Run the Python blocks of `path` as one script, check each expression, return the globals."""
    text, namespace = path.read_text(encoding="utf-8"), {}
    for block in PYTHON_BLOCK.finditer(text):
        tree = ast.increment_lineno(ast.parse(block[1]), text.count("\n", 0, block.start(1)))
        for statement in tree.body:
            if not isinstance(statement, ast.Expr):
                exec(compile(ast.Module([statement]), path, "exec"), namespace)
                continue
            value = eval(compile(ast.Expression(statement.value), path, "eval"), namespace)
            line = text.splitlines()[statement.end_lineno - 1]
            if isinstance(value, jax.Array | np.ndarray) and value.dtype.kind == "f":
                assert np.isfinite(value).all(), line
            assert_matches_comment(value, line)
    return namespace


@pytest.mark.slow_cases(r"^(?!histograms|saving-and-loading)")
@pytest.mark.parametrize("path", EXAMPLE_PAGES, ids=lambda path: path.stem)
def test_python_blocks_give_the_documented_values(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_page(path)


def test_readme_loop_minimizes_the_loss(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    namespace = run_page(ROOT / "README.md")
    parameters, compute_loss = namespace["parameters"], namespace["compute_loss"]
    assert parameters.shape == (2, 2)
    assert compute_loss(parameters) < compute_loss(namespace["model"].bandwidth.to_unconstrained())
    assert np.abs(jax.grad(compute_loss)(parameters)).max() < 1e-3


def test_the_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text() == make_api.render_reference(), "run `make docs`"


@pytest.mark.parametrize("module", make_api.MODULES, ids=lambda module: module.__name__)
def test_every_export_has_a_reference_entry(module):
    text = make_api.render_reference()
    section = text.partition(f"\n## {module.__name__}\n")[2].partition("\n## ")[0]
    documented = set(re.findall(r"^### `(\w+)[(`].*\n\n[^#]", section, re.MULTILINE))
    expected = {name for name in module.__all__ if not inspect.ismodule(getattr(module, name))}
    assert documented == expected


@pytest.mark.parametrize("module", make_api.MODULES, ids=lambda module: module.__name__)
def test_every_public_function_documents_its_return_value(module):
    undocumented = [
        name
        for name, value in make_api.list_public_objects(module)
        if inspect.isroutine(value)
        and inspect.signature(value).return_annotation not in (None, "None")
        and "\nReturns:\n" not in (inspect.getdoc(value) or "")
    ]
    assert undocumented == []


def list_anchors(path):
    """Return GitHub's anchor for each heading of the Markdown file `path`."""
    prose = FENCED_BLOCK.sub("", path.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_relative_links(path):
    """Return the file and the anchor of each relative link in a Markdown file or a notebook."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    prose = re.sub(r"`[^`]*`", "", FENCED_BLOCK.sub("", text))
    links = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose)
    return [((path.parent / name).resolve() if name else path, anchor) for name, anchor in links]


def test_relative_links_resolve():
    broken_links = [
        f"{page.name}: {target.name}#{anchor}"
        for page in [*ROOT.glob("*.md"), *MANUAL_PAGES, *NOTEBOOKS]
        for target, anchor in list_relative_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert broken_links == []


def test_every_page_is_in_an_index():
    indexes = [ROOT / "README.md", ROOT / "docs" / "user-guide" / "README.md"]
    linked_pages = {target for index in indexes for target, _ in list_relative_links(index)}
    assert set(MANUAL_PAGES) - linked_pages == set()
