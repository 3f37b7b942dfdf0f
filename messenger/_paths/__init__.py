"""Carries out `protocols.paths`: dials, listens, probes and shakes hands."""
