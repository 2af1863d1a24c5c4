"""Wrappers that change the specs and the data of an env together."""
