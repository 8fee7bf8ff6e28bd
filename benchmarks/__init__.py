"""Benchmarks of jaxkde against its peers. Run `python -m benchmarks --help`.

`jobs/` says what is measured, `jaxkde_calls` and `peers` how each library is called, `samples` on
what data, `reference` and `large_reference` the expected output, and `harness` and `report` how
it is timed and shown. Peers in R need `Rscript` on the PATH, with the packages ks and KernSmooth.
"""
