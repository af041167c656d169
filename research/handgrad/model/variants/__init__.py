"""The built-in networks. Each file uses only the public interface, so a copy of it is a network of one's own."""

from handgrad.model.layers import FORMULAS
from handgrad.model.network import Network

_DIVIDES = "m divides n"
SUMMARIES = {  # each one's formula, and the sizes that it takes
    "1": ("FC2(relu(FC1 x)), with x as the target", "n ≥ 16"),
    "2": ("tanh(FC2(tanh(drop(FC1(drop x)))))", "n ≥ 4"),
    "3": ("FC2([σ(FC1 x), mean(x)])", "n ≥ 8"),
    "4": ("FC2(σ(FC1 x))", "n ≥ 32"),
    "5": ("FC3([σ(FC1 x), FC2(σ x)])", "n ≥ 8"),
    "6": ("FC2(h), h_k = σ(FC1(group k)), one FC1 for all groups", _DIVIDES),
    "7": ("FC2([σ(FC1 x), FC1(σ x)])", "n ≥ 8"),
    "8": ("FC0(h), h_k = σ(group k · w1[k] + b1[k])", _DIVIDES),
    "9": ("FC2([σ(FC1 x), σ(FC2(x[:, :n/8+1]))])", "n ≥ 8"),
    "10": ("FC2([σ(FC1(first half)), relu(FC1(second half))])", "n ≥ 16, even"),
    "11": ("FC2(h), h_k = σ(x @ roll(w1, k) + b1), k = 0 … m−1", "m ≤ n"),
    "12": ("FC2(σ z) + mean(z), z = FC1 x", "n ≥ 16"),
    "13": ("FC2([σ(FC1 x), σ(x @ w1[::-1] + b1)])", "n ≥ 16"),
    "14": ("FC2(h), h_k = σ(Σ x_i · w1[i] over group k)", _DIVIDES),
    "15": ("FC2(h), h = σ(FC1 x); the loss gains Σ h² / B", "n ≥ 16"),
    "16": ("FC2([σ(FC1 x), σ(FC3(smooth x))]), smooth_i = x_i + x_{i+1} + x_{i+2}", "n ≥ 16"),
    "17": ("FC3([σ(FC1(x[:, 0::2])), relu(FC2(x[:, 1::2]))])", "n ≥ 16, even"),
    "18": ("FC5([relu(FC1 x), σ(FC2 x), tanh(FC3 x), softsign(FC4 x)])", "n ≥ 1"),
    "mlp": ("FC_L(relu(… relu(FC1 x))), into softmax cross-entropy or the squared loss", "any, such as 784-256-10"),
}


def formula_of(net: Network) -> str:
    if net.family == "mlp" and net.dropout_sites:
        return SUMMARIES["mlp"][0].replace("relu(… relu(FC1 x))", "dropout(relu(… dropout(relu(FC1 x))))")
    if net.family == "layer":
        return FORMULAS[net.name]
    return "predict(x)" if net.family == "own" else SUMMARIES[str(net.source)][0]
