"""A module's path in an attached model, in a form that compiled code can pass to a receipt.

One compiled function often serves every block of a model. A string would be a guarded constant
and compile once for each block, so the path travels as a tensor, which is an input of the graph.
"""

import threading

import torch
from torch import Tensor

_numbers: dict[str, int] = {}
_texts: list[str] = []
_lock = threading.Lock()


class ModulePath:
    def __init__(self, text: str) -> None:
        with _lock:
            if text not in _numbers:
                _numbers[text] = len(_texts)
                _texts.append(text)
        self.text = text
        with torch.inference_mode(False):
            self.number = torch.tensor([_numbers[text]], device="cpu")

    def __reduce__(self) -> tuple[type["ModulePath"], tuple[str]]:
        return ModulePath, (self.text,)  # another process numbers its paths differently


def text_of(number: Tensor) -> str:
    return _texts[int(number)]
