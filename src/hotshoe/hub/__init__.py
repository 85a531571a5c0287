"""Kernels on the Hugging Face Hub: which build a `kernels` client takes, and why not the others."""

from hotshoe.hub.rules import BuildChoice, choose_build

__all__ = ["BuildChoice", "choose_build"]
