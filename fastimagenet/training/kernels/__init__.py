"""A faster training pass for torchvision's ResNets, on Triton kernels that fuse the work between convolutions.

Batch norm, ReLU, additions and pooling take two thirds of an eager pass, all of it in reading and writing memory.
torch.compile saves less of that, and takes longer over each image size than a short recipe trains at it.
"""
