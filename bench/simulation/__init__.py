"""The CUDA path without a GPU. These modules patch torch's internals, so each needs a process of its own.

They prove nothing about speed, a real capture, cuDNN or NCCL.
"""
