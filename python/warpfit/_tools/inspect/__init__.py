"""Shows what a search finds for one key of a template."""
