"""Lowers a graph of ATen ops to generated CUDA templates, and to a plan that launches them."""
