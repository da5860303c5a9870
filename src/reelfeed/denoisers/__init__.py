"""A denoiser on its device: its precision, fp8, offloading, recomputation and compiling."""
