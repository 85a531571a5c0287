"""Sees the attention calls that do not go through hotshoe, in a program that is not changed."""
