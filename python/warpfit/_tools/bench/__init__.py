"""Times one job under stock, warpfit and the peers, each in a process of its own."""
