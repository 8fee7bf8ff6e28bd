import jax
import numpy as np
import pandas as pd

import jaxkde as jk
from tests.support import SCALE, WEIGHTS, X1, X2


def test_repr_includes_column_names_and_bandwidth():
    model = jk.kde(
        pd.DataFrame(X2, columns=["a", "b"]), jk.Bandwidth.from_scale(SCALE), weights=WEIGHTS
    )
    expected = "KDE(60 rows of ['a', 'b'], weighted, gaussian, h=[1.581, 2.062], correlation=0.54)"
    assert repr(model) == expected
    assert "converged after" in repr(jk.select_bandwidth(jk.kde(X1)))
    assert len(repr(jk.kde(np.eye(500), 1.0))) < 100


def test_repr_supports_traced_batched_and_abstract_leaves():
    def make_models(x):
        models = jk.kde(x, 1.0), jk.histogram(x, bins=4), jk.categorical(abs(x), 0.1)
        return (*models, jk.select_bandwidth(models[0], "normal"))

    texts = []
    batch = jax.jit(jax.vmap(lambda x: texts.extend(map(repr, make_models(x))) or make_models(x)))(
        X2.T
    )
    texts += [*map(repr, batch), *map(repr, jax.eval_shape(make_models, X1))]
    assert [text.partition("(")[0] for text in texts] == 3 * [
        type(model).__name__ for model in batch
    ]
    assert max(map(len, texts)) < 160
