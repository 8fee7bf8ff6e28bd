"""The public entry points, which validate input, resolve option names and build the models."""
