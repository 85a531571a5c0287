"""Importing this module registers `attn_implementation="hotshoe"` for the rest of the process.

`attach` never imports it, so that `detach()` can undo what `attach` alone has registered.
"""

from hotshoe.integrations.patches import Hold

# Pickled models name these hooks by this module's path.
from hotshoe.integrations.transformers_attention import (  # noqa: F401
    _check_implementation,
    _check_outputs,
    _follow_configs,
    _with_stock_masks,
    register,
)

__all__: list[str] = []

_never_released = Hold((register,))
