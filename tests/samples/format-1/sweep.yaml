format_version: 1
network: [7, 8, 20-5-3]
n: [64, 100]
m: {from: 8, to: 16, times: 2}
batch: {from: 1, to: 4, times: 4}
backend: [cpp, wmma]
threads: [2, 64]
exclude:
  - {backend: wmma, network: 7}
  - {device: gpu, precision: [fp16, bf16], batch: 1}
