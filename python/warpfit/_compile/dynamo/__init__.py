"""Compiles the graphs of `torch.compile(model, backend="warpfit")`."""
