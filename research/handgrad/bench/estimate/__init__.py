"""`memory`: what the models of `sizing` say of one job, for every usual card. Only measuring imports JAX or torch."""
