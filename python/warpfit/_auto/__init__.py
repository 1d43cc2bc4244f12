"""Discovers the modules of a process, and applies the patches of `import warpfit.auto`."""
