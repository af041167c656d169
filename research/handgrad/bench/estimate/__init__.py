"""`memory`: what the models of `sizing` say of one job, for every usual GPU. Only measuring imports JAX or torch."""
