"""The names of `survey` that the gate uses."""

from hotshoe.integrations.survey import DISPATCH, names_in_class

__all__ = ["DISPATCH", "names_in_class"]
