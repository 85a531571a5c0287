"""What `hotshoe doctor` finds. Only `probe`, which runs in a child process, imports torch."""
