"""Every op, defined once in NumPy for every dtype. The native kernels are tested against these definitions."""
