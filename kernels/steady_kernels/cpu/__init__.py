"""The C++ back end. Its sources are in csrc/, and docs/cpu.md describes it."""

from steady_kernels.cpu.kernels import CpuKernels, supported_isas

__all__ = ["CpuKernels", "supported_isas"]
