"""CPU offload: training pass by pass, for a GPU that cannot hold a wide layer's step, or even the weights."""
