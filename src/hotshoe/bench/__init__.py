"""What `hotshoe bench` measures: hotshoe beside other libraries, interleaved in one run."""
