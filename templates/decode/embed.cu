// y = table[ids]. An id outside the table gives a row of NaN.
#pragma warpfit in      table[entries, COLS]: Elem
#pragma warpfit in      ids[rows]: Id values(0, entries)
#pragma warpfit out     y[rows, COLS]: Elem
#pragma warpfit work    bytes(2 * rows * COLS * sizeof(Elem))
#pragma warpfit type    Id = i64, i32
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit require COLS > 0 && COLS <= 1048576

#pragma warpfit tune    VEC = alignment(16 / sizeof(Elem), table, y)
#pragma warpfit tune    THREADS = team(COLS / VEC)
#pragma warpfit cpu     THREADS = 1
#pragma warpfit launch  grid(rows) block(THREADS) dependent

#include "lib/math.cuh"

__global__ void embed(const Id* ids, const Elem* table, Elem* y, i64 entries) {
  admit_next_kernel();
  wait_for_previous_kernel();
  const i64 row = blockIdx.x, id = ids[row];
  const bool is_known = id >= 0 && id < entries;
  for (int col = threadIdx.x * VEC; col < COLS; col += THREADS * VEC) {
    store_pack(y + row * COLS + col, is_known ? load_pack<VEC>(table + id * COLS + col)
                                              : narrow<Elem>(Floats<VEC>(not_a_number())));
  }
}
