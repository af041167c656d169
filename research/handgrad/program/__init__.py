"""A derivation as a program: recorded on placeholders, cut into stages, and laid out in memory.

recorder      runs the derivation on shapes alone, and lists its op calls
planner       cuts that list into stages, each of which is one kernel
patterns      finds where one read of x can serve twice
store         keeps track of what the planner has put in memory
plan          the stages, and the tensors that they read and write
arena         gives every intermediate buffer a place in one allocation
sizes         stands in for sizes that are known only at run time
general       records a derivation on such sizes, with the names that it gives its values
listing       turns that into straight-line products and loops, for the C++ back end and for export
windows       says which part of its operands a part of a value needs
passes        cuts a recording into passes over blocks of columns, for a card that cannot hold a wide layer
lone_product  records one product of such a pass, for a compiled back end
cost          counts the arithmetic and the bytes
"""
