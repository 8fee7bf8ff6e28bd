"""Select a bandwidth for a sample that is spread over several machines.

Start it once on each, with the first machine's address:

    python examples/cluster.py first-machine:1234 2 0
    python examples/cluster.py first-machine:1234 2 1

The first machine listens on that address, without authentication, so use a network that you trust.
"""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxkde as jk

address, process_count, process_index = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.distributed.initialize(
    address,
    process_count,
    process_index,
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
)

# Each machine loads only its own rows.
local_rows = np.random.default_rng(process_index).normal(size=(256, 2)).astype(np.float32)
row_sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
x = jax.make_array_from_process_local_data(row_sharding, local_rows)

fit = jk.select_bandwidth(jk.kde(x, 1.0), "mlcv")
gradient = jax.jit(jax.grad(lambda h, x: jk.criteria.mlcv(jk.kde(x, h))))(0.3, x)
print(*np.asarray(fit.bandwidth.h), float(fit.value), float(gradient))
