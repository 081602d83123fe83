"""Runs the ranks and the spares of `gradbus run --spares`, as `python -m gradbus._spares`."""
