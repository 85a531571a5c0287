"""Run hotshoe inside other libraries' models. docs/hosts.md describes each host.

Importing `transformers` or `diffusers` from here registers the name "hotshoe" with that host.

Note on pickles: a pickled attached model names these, so they can be neither renamed nor moved.
- Every attribute that starts with `_hotshoe_`, and the values that it can take.
- `sites.Site`, `Documents` and `PrivateCopy`, `function_mode._RoutedMethod`,
  `diffusers._AttachedBackend`, `drift._WatchedPipeline` and `patches.Hold`, with their attributes.
- `ModulePath`, in `hotshoe.selection.module_paths`.
- Every function that is registered as a forward hook, stored as a check, or part of a `Patch`.
"""
