"""Our Triton kernels. `kernels` holds the device code, the other modules launch it."""
