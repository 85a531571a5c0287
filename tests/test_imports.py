"""Modules import one another in one direction. import-linter holds the order of the packages."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("hotshoe", cache_dir=None)
    # The one exception: a saved program enters hotshoe at the op, which has to choose its kernel.
    graph.remove_import(importer="hotshoe.providers.ops", imported="hotshoe.selection.choice")
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    # A package's `__init__` only gathers its public names.
    modules = {name: found for name, found in imports.items() if not graph.find_children(name)}
    assert set(TopologicalSorter(modules).static_order()) >= {"hotshoe.api", "hotshoe.gate.page"}
