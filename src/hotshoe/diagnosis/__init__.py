"""The checks behind `hotshoe doctor`. Only its child process imports torch."""
