"""The Triton back end. `detect.load_gpu_kernels` is the way in; only it imports Triton."""
