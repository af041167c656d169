"""The code generators turn a stage's row-wise work into the text that fills the gaps of a hand-written kernel."""
