"""What this machine has. Nothing here imports JAX, torch or Triton."""
