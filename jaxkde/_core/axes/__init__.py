"""One-dimensional kernel operations per column type: unbounded, bounded, periodic, categorical."""
