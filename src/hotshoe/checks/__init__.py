"""Measurements of the providers on this machine."""
