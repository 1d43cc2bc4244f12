"""Sets up and times the jobs that `warpfit bench` and the published figures compare."""
