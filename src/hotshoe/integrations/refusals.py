"""The errors that every host integration shares."""

import contextlib
from collections.abc import Iterator
from importlib import metadata

from hotshoe.core.errors import Reason, UnavailableError, UnsupportedError

KNOWN_TO_WORK = {
    "diffusers": ("0.40.0", "0.43.0"),
    "transformers": ("5.13.0", "5.14.1", "5.17.0", "5.27.1"),
    "vllm-omni": ("0.30.0", "0.32.0rc1"),
}


def unsupported(code: str, message: str, fix: str) -> UnsupportedError:
    reason = Reason(f"unsupported-{code}", message, fix)
    return UnsupportedError("hotshoe cannot serve this attention call", [reason])


def refuse(code: str, message: str, fix: str) -> None:
    """Raise `unsupported`. Under torch.compile this returns, and the compiled code raises."""
    import torch  # vLLM-Omni's plugin imports this module, and loads little

    if not torch.compiler.is_compiling():
        raise unsupported(code, message, fix)
    from hotshoe.integrations import compiled

    compiled.refuse(code, message, fix)


def refuse_dropout(probability: float | None) -> None:
    if probability:
        raise unsupported(
            "dropout",
            f"it asks for attention dropout of {probability}",
            "call model.eval(), or set the model's attention dropout to 0",
        )


def changed_interface(host: str, change: str) -> UnavailableError:
    try:
        installed = f"{host} {metadata.version(host)}"
    except metadata.PackageNotFoundError:
        installed = host
    versions = KNOWN_TO_WORK[host]
    reason = Reason(
        "host-interface-changed",
        f"{change}; known to work: {host} {', '.join(versions[:-1])} and {versions[-1]}",
        f"pip install {host}=={versions[-1]}",
    )
    return UnavailableError(f"hotshoe cannot plug into {installed}", [reason])


@contextlib.contextmanager
def private_interface(host: str) -> Iterator[None]:
    """Around code that reaches for names which the host is free to change."""
    try:
        yield
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == host.replace("-", "_"):
            fix = f"pip install {host}=={KNOWN_TO_WORK[host][-1]}"
            reason = Reason("not-installed", f"{host} is not installed", fix)
            raise UnavailableError(f"hotshoe cannot plug into {host}", [reason]) from error
        raise changed_interface(host, f"its interface has changed ({error})") from error
