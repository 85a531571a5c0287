"""What doctor knows of attention packages, the programs that call them, and their releases."""
