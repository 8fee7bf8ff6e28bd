import signal

import jax
import numpy as np
import pytest

import jaxkde as jk
from tests import oracle
from tests.support import X1, draw_sample


def test_progress_bar_completes_without_changing_result(capsys):
    fit = jk.select_bandwidth(jk.kde(X1), progress=True)
    np.testing.assert_allclose(fit.bandwidth.h, oracle.select_mlcv_bandwidth(X1), rtol=2e-3)
    assert "100%" in capsys.readouterr().err


def test_interrupt_stops_long_search_without_progress_bar(request, monkeypatch):
    # A process that a shell starts in the background ignores interrupts.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    evaluations = []

    def criterion(model):
        jax.debug.callback(lambda: evaluations.append(None))
        return ((model.bandwidth.h - 0.3) ** 2).sum()

    # The signal arrives between two evaluations, as one during compiled code is handled there.
    monkeypatch.setattr(
        "jaxkde._selection.cross_validation.ignore_progress",
        lambda *_: signal.raise_signal(signal.SIGINT),
    )

    with pytest.raises(KeyboardInterrupt):
        jk.select_bandwidth(jk.kde(draw_sample(2**14, 1), 1.0), criterion)
    assert len(evaluations) == 1


def test_progress_bar_of_binned_search_completes(capsys):
    model = jk.kde(X1, engine=jk.engines.Auto(exact_rows=0))
    fit = jk.select_bandwidth(model, progress=True)
    np.testing.assert_allclose(fit.bandwidth.h, oracle.select_mlcv_bandwidth(X1), rtol=1e-2)
    assert "100%" in capsys.readouterr().err


def test_traced_selection_has_no_callback():
    program = jax.make_jaxpr(lambda x: jk.select_bandwidth(jk.kde(x, 1.0), progress=True).value)
    assert "callback" not in str(program(X1))
