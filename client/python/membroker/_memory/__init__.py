"""The objects that own or keep memory: buffers, heaps, shared buffers, views and submissions."""
