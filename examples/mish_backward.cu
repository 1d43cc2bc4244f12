// The gradient of mish.cu. A backward template's arguments go by the forward one's names.

#pragma warpfit in      dy[n...]: Elem
#pragma warpfit in      x[n...]: Elem
#pragma warpfit out     dx[n...]: Elem
#pragma warpfit scalar  scale: f32 = 1
#pragma warpfit tune    THREADS = 256, 128
#pragma warpfit cpu     THREADS = 1
#pragma warpfit tune    TILE = 1024, 4096
#pragma warpfit launch  grid(ceil_div(n, TILE)) block(THREADS)

__global__ void mish_backward(const Elem* dy, const Elem* x, Elem* dx, float scale, i64 n) {
  const i64 first = blockIdx.x * i64{TILE};
  for (i64 i = first + threadIdx.x; i < min(n, first + TILE); i += THREADS) {
    const float clipped = fminf(float(x[i]), 20.0f);
    const float e = expf(clipped);
    const float t = e * (e + 2);
    const float slope_of_tanh = 4 * e / (t + 2) * (e + 1) / (t + 2);
    dx[i] = Elem(scale * float(dy[i]) * (t / (t + 2) + clipped * slope_of_tanh));
  }
}
