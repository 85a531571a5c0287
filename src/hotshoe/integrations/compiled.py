"""Defines the ops of `refusals` for a saved program."""

from hotshoe.integrations import refusals  # noqa: F401
