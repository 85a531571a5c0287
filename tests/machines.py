"""Machines described as values, and what a backend resolves to on each."""

from hotshoe.core.host import Host
from hotshoe.core.request import NO_HINTS, Request
from hotshoe.selection import names
from hotshoe.selection.resolver import resolve


def _nvidia(name, *capability):
    return Host("cuda", name, capability, "2.13.0", cuda="13.0")


V100 = _nvidia("V100", 7, 0)
A100 = _nvidia("A100", 8, 0)
RTX_3090 = _nvidia("RTX 3090", 8, 6)
H100 = _nvidia("H100", 9, 0)
B200 = _nvidia("B200", 10, 0)
RTX_5090 = _nvidia("RTX 5090", 12, 0)
MI300 = Host("cuda", "MI300", None, "2.13.0", rocm="7.0")
MUSA = Host("musa", "MUSA", torch="2.13.0")
XPU = Host("xpu", "XPU", torch="2.13.0")
APPLE = Host("mps", "Apple", torch="2.13.0")
CPU = Host("cpu", "CPU", torch="2.13.0")
ALL = (CPU, V100, A100, H100, B200, RTX_5090, MI300, MUSA, XPU, APPLE)


def request_on(host, **fields):
    return Request(host.device_type, "float16", 8, 8, 128, 128)._replace(**fields)


def plan_on(host, backend="auto", hints=NO_HINTS, **fields):
    providers = names.candidates(backend, host)
    return resolve(backend, request_on(host, **fields), host, providers, hints=hints)[0]
