"""The built-in layers. Each file uses only the public interface, so a copy of it is a layer of one's own."""

FORMULAS = {
    "rms_norm": "rms(x) · g",
    "layer_norm": "std(x) · g + b",
    "swiglu": "x + (silu(u w_gate) · (u w_up)) w_down, u = rms(x) · g",
    "gelu_mlp": "x + gelu((std(x) · g + b) w1 + b1) w2 + b2",
    "lora": "x w + scale · (x a) b, with w frozen",
    "narrow_mlp": "relu(… relu(x w1) w2 …) w_last",
    "linear_cross_entropy": "the mean cross-entropy of x w, over the rows whose label is not −100",
}
