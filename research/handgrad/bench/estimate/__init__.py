"""`memory`: what the models of `vram` say of one job, for every usual GPU. Only measuring imports JAX or torch."""
