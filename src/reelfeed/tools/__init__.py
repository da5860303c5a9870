"""Programs built on the rest: sweeps, the check of an installation, and proxies."""
