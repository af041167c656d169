# Where the GPU overtakes the CPU, in fp32. It needs a card.
network: 7
n: {from: 64, to: 4096, times: 4}
batch: {from: 1, to: 4096, times: 16}
backend: [torch, cpp, triton]
device: [cpu, gpu]
