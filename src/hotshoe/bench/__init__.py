"""`hotshoe bench`: hotshoe beside its peers, interleaved in one run."""
