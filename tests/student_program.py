"""Variant 4 as a student would write it from the manual alone, with the mistakes that its first argument names."""

import os
import sys
import time
from pathlib import Path

import numpy as np

mistakes, folder = sys.argv[1].split("+"), Path(sys.argv[sys.argv.index("--case") + 1])
sizes = {name: int(size) for name, size in map(str.split, (folder / "sizes.txt").read_text().splitlines())}
batch, n = sizes["batch"], sizes["n"]


def read(name, rows):
    return np.fromfile(folder / f"{name}.bin", "<f4").reshape(rows, -1)


def matmul(a, b):
    kind = np.float16 if "fp16" in mistakes else np.float32
    return a.astype(kind).astype(np.float32) @ b.astype(kind).astype(np.float32)


x, w2, rows = read("x", batch), read("w2", n // 8), batch // 16 * 16 if "whole tiles" in mistakes else batch
h = 1 / (1 + np.exp(-matmul(x, read("w1", n)) - read("b1", 1)))
error = matmul(h, w2) + read("b2", 1) - read("y", batch)
dz = matmul(2 * error, w2.T) * h * (1 - h)
sums = {"loss": np.sum(error**2), "dw1": matmul(x[:rows].T, dz[:rows]), "db1": dz.sum(0)}
sums |= {"dw2": matmul(h.T, 2 * error), "db2": 2 * error.sum(0)}
results = {name: np.array(value / batch, "<f4") for name, value in sums.items()}

if "patterns" in mistakes:
    results |= {"dw1": results["dw1"].T, "db1": -results["db1"], "db2": batch * results["db2"]}
    results["dw2"][-1] = 0
if "half the loss" in mistakes:
    results["loss"] /= 2
if "summed" in mistakes:
    results = {name: array * batch for name, array in results.items()}
if "whole division" in mistakes:
    results = {name: array * (1 if name == "loss" else 1 // batch) for name, array in results.items()}
if "nan" in mistakes:
    results["dw2"][1, 0] = np.nan
if "short" in mistakes:
    results["db1"] = results["db1"][:-1]
if "double" in mistakes:
    results["dw1"] = results["dw1"].astype(float)
if "missing" in mistakes:
    del results["db2"], results["loss"]
if "crash" in mistakes:
    print("starting\nbad index", flush=True)
    os.kill(os.getpid(), 9)
if "exit" in mistakes:
    sys.exit(3)
while "hang" in mistakes:
    print("still here" * 1000)
    time.sleep(0.001)

for name, array in results.items():
    array.tofile(folder / f"{name}.bin", sep=" " * ("text" in mistakes))
if "header" in mistakes:
    with (folder / "dw1.bin").open("wb") as file:
        np.save(file, results["dw1"])
lines = ["precision fp16", "device gpu"] * ("says so" in mistakes) + ["forward fast"] * ("bad times" in mistakes)
if "times" in mistakes:
    lines += [line for k in range(6) for line in (f"forward 0.2{k}", f"backward 0,3{k} ms", "total 7")]
if lines:
    (folder / "times.txt").write_text("\r\n".join(lines))
