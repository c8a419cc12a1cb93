"""The implementation of `membroker.torch`. Its modules import PyTorch."""
