"""Samples to tensors.

batch     `Batch`, and the functions that make one
grids     where each sample lies in its batch, and the ids, labels and positions that follow
visual    the masks, grids, codes and transitions of a batch's images
transfer  copying a batch to a GPU, and pickling it for another process
"""
