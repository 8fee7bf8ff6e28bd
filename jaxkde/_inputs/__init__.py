"""Readers that validate user input and convert it to the types of `_core`."""
