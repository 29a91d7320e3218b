"""A stub H100, for the GPU path on machines that have no GPU.

CUDA tensors, SDPA's dispatch, Inductor's CUDA code, Triton's compiles and launches, the caching allocator,
graph capture and symmetric memory are real, and so is the host's time. No kernel runs. So it shows no
floating-point value, no device time and nothing of NCCL.

    python -m tests.stub_gpu python script.py    # runs any command on it
"""
