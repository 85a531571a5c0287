"""hotshoe inside other libraries' models. docs/hosts.md describes each.

Importing `transformers` or `diffusers` from here registers the name "hotshoe" with that host.
"""
