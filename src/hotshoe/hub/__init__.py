"""Load kernels from the Hugging Face Hub, and explain which build a `kernels` client selects."""

from hotshoe.hub.rules import BuildChoice, choose_build

__all__ = ["BuildChoice", "choose_build"]
