from hotshoe.conformance.comparison import output_tolerance

__all__ = ["output_tolerance"]
