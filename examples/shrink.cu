// An ordinary program for nvcc, which docs/tutorial.md turns into a tuned op without an edit.
#include <cuda_runtime.h>

#include <cstdio>
#include <vector>

#ifndef ITEMS
#define ITEMS 4
#endif

// Moves each value towards 0 by `amount`, and no further.
__global__ void shrink(const float* x, float* y, float amount, long long n) {
  const long long first = static_cast<long long>(blockIdx.x) * blockDim.x * ITEMS + threadIdx.x;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const long long i = first + item * blockDim.x;
    if (i < n) y[i] = x[i] - fminf(fmaxf(x[i], -amount), amount);
  }
}

int main() {
  std::vector<float> values(256 * ITEMS, 2);
  const size_t bytes = values.size() * sizeof(float);
  float* data = nullptr;
  cudaMalloc(&data, bytes);
  cudaMemcpy(data, values.data(), bytes, cudaMemcpyHostToDevice);
  shrink<<<1, 256>>>(data, data, 0.5f, values.size());
  cudaMemcpy(values.data(), data, bytes, cudaMemcpyDeviceToHost);
  std::printf("%g\n", values.back());
}
