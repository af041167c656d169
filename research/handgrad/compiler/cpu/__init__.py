"""Orders a program as matmuls and loops whose sizes are known only at run time."""
