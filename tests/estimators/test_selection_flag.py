import pickle

import jax

import jaxkde as jk
from jaxkde._estimators.wrapping import has_selected_bandwidth
from tests.support import X2


def test_selection_flag_is_kept_and_stored_without_changing_the_pytree_structure(tmp_path):
    selected, explicit = jk.kde(X2, structure="diagonal"), jk.kde(X2, 0.5)
    assert jax.tree.structure(selected) == jax.tree.structure(explicit)
    for model, expected in [
        (selected, True),
        (selected.marginal(0), True),
        (jk.select_bandwidth(explicit, "scott").model, True),
        (explicit, False),
        (selected.with_bandwidth(0.5), False),
    ]:
        jk.save(tmp_path / "model.npz", model)
        copies = jk.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))
        for copy in (model, *copies):
            assert has_selected_bandwidth(copy) is expected
