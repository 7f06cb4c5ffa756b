"""What torch must know about our operators, beside their kernels."""
