"""Values for the mock GPU: Triton's kernels run in its interpreter, and library kernels by their CPU forms."""
