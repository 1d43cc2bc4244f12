"""Makes PyTorch ops of the templates. Each file holds one op, or a family that shares a kernel."""
