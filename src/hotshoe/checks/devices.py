"""The `--device` of a command."""

import torch

from hotshoe.core.causes import described
from hotshoe.core.errors import InputError


def checked_device(device: str | None) -> str:
    """With its index, as a call would name it. The default is the accelerator, if there is one."""
    device = device or str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {device!r} cannot be used: {described(error)}") from error
    return str(probe.device)
