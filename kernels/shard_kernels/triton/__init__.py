"""Our Triton kernels. The modules whose names end in `kernels` hold the device code, and the others launch it."""
