"""The same kernels for Hopper, in Gluon, the lower level of Triton, after FlashAttention-3 (arXiv 2407.08608).

A program stays on its multiprocessor and takes tile after tile. One warp only loads, and runs ahead into the next
tile. Two warpgroups, the workers, each own half of a tile's rows, so one's softmax overlaps the other's products.
"""
