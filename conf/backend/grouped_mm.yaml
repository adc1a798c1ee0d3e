name: grouped_mm # PyTorch's grouped matrix product, on CPU and CUDA
