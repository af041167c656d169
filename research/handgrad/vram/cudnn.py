"""The memory that cuDNN asks for besides its results, under PyTorch and under XLA. Only a GPU can ask cuDNN itself."""

from handgrad_native.blocks import ceil_div

# For each layer of a recurrent network: its gates, and how many hidden vectors it keeps of each time step.
RECURRENT = {"lstm": (4, 6), "gru": (3, 7), "rnn_tanh": (1, 3), "rnn_relu": (1, 3)}


def recurrent_elements(kind: str, hidden_elements: int, layers: int, has_dropout: bool) -> tuple[int, int]:
    """The reserve that forward leaves for backward, and each pass's workspace. One layer gives `hidden_elements`."""
    gates, kept = RECURRENT[kind]
    return hidden_elements * (kept * layers - 1 + (layers - 1) * has_dropout), hidden_elements * gates * layers


def attention_sums(batch: int, heads: int, queries: int, width: int) -> tuple[int, int]:
    """Backward sums in fp32: a number for each query, and the queries' gradient. These are their bytes."""
    rows = batch * heads * 128 * ceil_div(queries, 128)
    return 4 * rows, 4 * rows * 32 * ceil_div(width, 32)
