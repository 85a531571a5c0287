"""The parts of the integrations that only torch.compile runs. Importing them loads the compiler."""

import torch

from hotshoe.integrations import reading, refusals, survey
from hotshoe.selection.tracing import keep_in_graph


@torch.library.custom_op("hotshoe::refuse_model", mutates_args=())
def refuse(code: str, message: str, fix: str) -> None:
    """Raises each time the compiled code runs. Raised while tracing, an error loses its type."""
    raise refusals.unsupported(code, message, fix)


keep_in_graph(refuse)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def class_computes_attention(kind: type, *children: str) -> bool:
    """`survey.examine` by the class and the children's names, which are constants of a trace."""
    return survey.route_by_names(kind, reading.names_in_class(kind), children) is not None
