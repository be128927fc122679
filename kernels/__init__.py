"""The compiled modules and the Triton kernels of cassi_fast, installed as ``cassi_fast_kernels``."""
