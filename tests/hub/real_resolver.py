"""Runs the real client's resolver on machines read from stdin, by replacing what it can see.

Prints the client's version, and for each case the builds that tie for first place.
"""

import contextlib
import importlib.util
import json
import platform
import sys
from types import SimpleNamespace

import kernels

modern = importlib.util.find_spec("kernels._internals")
variants = importlib.import_module("kernels._internals.variants" if modern else "kernels.variants")
torch = sys.modules["torch"] = SimpleNamespace(_C=SimpleNamespace())


def become(torch_version, backend, cxx11_abi, arch, system):
    family = backend.rstrip("0123456789")
    digits = backend.removeprefix(family)
    version = f"{digits[:-1]}.{digits[-1:]}"
    torch.__version__ = torch_version
    torch.compiled_with_cxx11_abi = lambda: cxx11_abi
    torch.backends = SimpleNamespace(mps=SimpleNamespace(is_available=lambda: family == "metal"))
    torch.version = SimpleNamespace(
        cuda=version if family == "cu" else None,
        hip=version if family == "rocm" else None,
        xpu=f"{digits[:4]}0{digits[4:]}00" if family == "xpu" else None,
    )
    platform.machine, platform.system = lambda: arch, lambda: system.title()
    platform.mac_ver = lambda: ("26.0", None, None)


def first_choice(parsed):
    result = variants.resolve_variant(parsed)
    return result[0] if isinstance(result, tuple) else result


def winners(names, machine):
    become(*(machine[key] for key in ("torch", "backend", "cxx11_abi", "arch", "os")))
    parsed = []
    for name in names:
        with contextlib.suppress(ValueError):
            parsed.append(variants.parse_variant(name))
    # The sort is stable, so a build ties for first place if it wins when it is listed first.
    return [build.variant_str for build in parsed if first_choice([build, *parsed]) is build]


print(json.dumps([kernels.__version__, [winners(*case) for case in json.load(sys.stdin)]]))
