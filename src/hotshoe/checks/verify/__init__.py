"""`hotshoe verify`: every provider against `reference`, feature by feature."""
