"""Store models in files and pickles, under names that do not depend on the package's layout.

`table` names the stored classes and fields, and `state` converts an object to and from nested
dictionaries with those names. `npz`, `pickling` and `unpickling` write and read that state.
"""
