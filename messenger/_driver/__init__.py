"""Carries out `protocols.connection`: moves records over links, wakes tasks, encodes values."""
