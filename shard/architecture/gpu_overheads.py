"""What a shard takes on a GPU besides its tensors, in bytes. The planner and the shard must count the same."""

CUDA_CONTEXT = 700 << 20
NCCL_BUFFERS = 500 << 20
