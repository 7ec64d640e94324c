"""Plain float32 torch: the oracle for the other back ends. Its bits may change with the batch."""

from steady_kernels.reference.kernels import ReferenceKernels

__all__ = ["ReferenceKernels"]
