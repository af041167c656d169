"""`memory`: what `vram` says of one job, for every usual GPU. A framework is imported only for a model of its own."""
