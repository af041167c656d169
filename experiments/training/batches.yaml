# Does a larger batch cost accuracy? Name the folder of Fashion-MNIST's four idx files with data=FOLDER.
task: train
network: 784-256-10
data: fashion-mnist
held_out: 0.16667 # 10,000 rows, on which the learning rate is tuned
epochs: 10
batch: [32, 128, 512, 2048, 8192]
lr: {from: 3.16228e-5, to: 0.0316228, count: 7} # two for each power of ten
seed: [0, 1, 2]
