"""Has a language model propose templates for a PyTorch function, and keeps the best right one."""
