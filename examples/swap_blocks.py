"""Swaps handgrad's blocks into a PyTorch model, which keeps its weights and goes on training.

python examples/swap_blocks.py
"""

import torch
from torch import nn

import handgrad

DEVICE, N, HIDDEN = "cuda" if torch.cuda.is_available() else "cpu", 64, 176


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(N, eps=1e-6)
        self.gate, self.up = nn.Linear(N, HIDDEN, bias=False), nn.Linear(N, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, N, bias=False)

    def forward(self, x):
        u = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(u)) * self.up(u))


def swapped(block):
    """Our weights are [inputs, outputs], so they are the transposes of those of nn.Linear."""
    ours = handgrad.torch_module(handgrad.layer("swiglu", n=N, hidden=HIDDEN))
    weights = {f"w_{name}": getattr(block, name).weight.T for name in ("gate", "up", "down")}
    ours.load_state_dict({"g": block.norm.weight, **weights})
    return ours.to(DEVICE)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, N), FeedForward(), FeedForward(), nn.Linear(N, 1)).to(DEVICE)
x = torch.randn(16, 32, 8, device=DEVICE)
y, before = x[..., :1] * x[..., 1:2], model(x)

for place, block in enumerate(model):
    if isinstance(block, FeedForward):
        model[place] = swapped(block)
print(f"The swap changes the outputs by at most {(model(x) - before).abs().max():.1e}.")

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(101):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        loss = nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"At step {step}, the loss is {loss.item():.4f}.")
