"""What every Triton launch passes."""

# Later versions of Triton fuse multiplies and adds only when asked. A loop that gains from a pipeline asks for its own.
OPTIONS = {"enable_fp_fusion": True, "num_stages": 1}
