"""Runs checks of the providers in child processes, for `hotshoe verify` and `make gpu`."""
