"""A module's path in an attached model, in a form that compiled code can pass to a receipt.

One compiled function often serves every block of a model. A string would be a guarded constant
and compile once for each block, so the path travels as a tensor, which is an input of the graph.
The tensor holds the text itself, so it means the same in a program that another process loads.
Pickled models name this module and its class, so neither may move.
"""

import torch
from torch import Tensor

_BYTES = 256  # paths are padded to a multiple of this, so that their tensors have one shape


class ModulePath:
    def __init__(self, text: str) -> None:
        self.text = text
        encoded = text.encode()
        padded = encoded.ljust((len(encoded) // _BYTES + 1) * _BYTES, b"\0")
        with torch.inference_mode(False):
            self.encoded = torch.tensor(list(padded), dtype=torch.uint8, device="cpu")

    def __reduce__(self) -> tuple[type["ModulePath"], tuple[str]]:
        return ModulePath, (self.text,)


def text_of(encoded: Tensor) -> str | None:
    """The path in a tensor. None for a program of release 0.1.0, which saved only a number."""
    if encoded.dtype != torch.uint8:
        return None
    return bytes(encoded.tolist()).rstrip(b"\0").decode()
