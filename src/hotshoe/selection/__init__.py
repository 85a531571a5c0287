"""From a backend name to the kernel that runs, and the proof that it did."""
