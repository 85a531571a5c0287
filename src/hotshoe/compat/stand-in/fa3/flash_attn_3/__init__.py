"""hotshoe's stand-in. This folder is on the path only after `hotshoe.compat.install()`."""

from hotshoe.compat._importing import fill as _fill

_fill(__name__)
