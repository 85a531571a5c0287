"""Python runs this at start-up in each process that `hotshoe watch` or `hotshoe.watch` reaches.

It imports hotshoe, which finds HOTSHOE_WATCH set and begins to watch. It may run in any release of
Python, in an environment that lacks hotshoe, so it keeps to old syntax and the standard library.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _import_hotshoe():  # type: () -> None
    import importlib.util

    if importlib.util.find_spec("hotshoe") is not None:
        import hotshoe

        hotshoe.watch  # noqa: B018  an older release has none
        return
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.util.spec_from_file_location("hotshoe", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None  # noqa: PT018
    sys.modules["hotshoe"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._saved_programs.give_up()  # it would import what this environment may lack


def _report(error):  # type: (Exception) -> None
    import json

    text = "%s cannot load it: %r" % (sys.executable, error)
    for setting in json.loads(os.environ["HOTSHOE_WATCH"]):
        with open(os.path.join(setting[0], "remark-%d.json" % os.getpid()), "w") as file:
            json.dump(["fault", text, ""], file)


def _run_the_one_that_this_hides():  # type: () -> None
    sys.path[:] = [it for it in sys.path if os.path.abspath(it) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


try:
    if os.environ.get("HOTSHOE_WATCH"):
        _import_hotshoe()
except Exception as error:
    _report(error)
finally:
    _run_the_one_that_this_hides()
