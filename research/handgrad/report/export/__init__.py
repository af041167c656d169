"""What `export` writes: programs and a notebook that are made to be read, in each language.

programs  nn.py, nn.cpp and nn_tensor.cu, from the templates and the network's own lines
notebook  nn.ipynb
commands  the commands that build the programs on this machine
"""
