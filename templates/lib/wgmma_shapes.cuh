// The wgmma.m64nNk16 instruction for each N, which must name all its registers. Use lib/wgmma.cuh.
#pragma once

#include "lib/pack.cuh"

// A is in shared memory if it is a descriptor, and in registers if it is a fragment.
template <typename T, bool IS_A_MN_MAJOR, bool IS_B_MN_MAJOR, int FRAGMENTS, typename A>
__forceinline__ void wf_wgmma(Floats<8> (&sums)[FRAGMENTS], const A& a, unsigned long long b,
                              int adds) {
  static_assert(FRAGMENTS % 2 == 0 && FRAGMENTS <= 16, "N is a multiple of 32, up to 256");
  // clang-format off
#define WF_SUMS_32 "%0, %1, %2, %3, %4, %5, %6, %7, " \
  "%8, %9, %10, %11, %12, %13, %14, %15"
#define WF_SUMS_64 WF_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31"
#define WF_SUMS_96 WF_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39, " \
  "%40, %41, %42, %43, %44, %45, %46, %47"
#define WF_SUMS_128 WF_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55, " \
  "%56, %57, %58, %59, %60, %61, %62, %63"
#define WF_SUMS_160 WF_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71, " \
  "%72, %73, %74, %75, %76, %77, %78, %79"
#define WF_SUMS_192 WF_SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87, " \
  "%88, %89, %90, %91, %92, %93, %94, %95"
#define WF_SUMS_224 WF_SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103, " \
  "%104, %105, %106, %107, %108, %109, %110, %111"
#define WF_SUMS_256 WF_SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119, " \
  "%120, %121, %122, %123, %124, %125, %126, %127"
#define WF_TIE(f) "+f"(sums[f][0]), "+f"(sums[f][1]), "+f"(sums[f][2]), "+f"(sums[f][3]), \
                  "+f"(sums[f][4]), "+f"(sums[f][5]), "+f"(sums[f][6]), "+f"(sums[f][7])
#define WF_TIES_32 WF_TIE(0), WF_TIE(1)
#define WF_TIES_64 WF_TIES_32, WF_TIE(2), WF_TIE(3)
#define WF_TIES_96 WF_TIES_64, WF_TIE(4), WF_TIE(5)
#define WF_TIES_128 WF_TIES_96, WF_TIE(6), WF_TIE(7)
#define WF_TIES_160 WF_TIES_128, WF_TIE(8), WF_TIE(9)
#define WF_TIES_192 WF_TIES_160, WF_TIE(10), WF_TIE(11)
#define WF_TIES_224 WF_TIES_192, WF_TIE(12), WF_TIE(13)
#define WF_TIES_256 WF_TIES_224, WF_TIE(14), WF_TIE(15)

// The numbers are those of the operands that follow the sums.
#define WF_TYPED(type, N, ADDS, B, B_MAJOR, A0, A1, A2, A3)                                    \
  if constexpr (kSame<A, Pack<T, 8>>) {                                                        \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #ADDS ", 0;"                         \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type               \
                 " {" WF_SUMS_##N "}, {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B          \
                 ", adds, 1, 1, %" #B_MAJOR "; }"                                              \
                 : WF_TIES_##N                                                                 \
                 : "r"(adds), "l"(b), "n"(int{IS_B_MN_MAJOR}), "r"(a.words[0]),                \
                   "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]));                         \
  } else {                                                                                     \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #ADDS ", 0;"                         \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type               \
                 " {" WF_SUMS_##N "}, %" #A0 ", %" #B ", adds, 1, 1, %" #A1 ", %" #B_MAJOR "; }" \
                 : WF_TIES_##N                                                                 \
                 : "r"(adds), "l"(b), "n"(int{IS_B_MN_MAJOR}), "l"(a), "n"(int{IS_A_MN_MAJOR})); \
  }
#define WF_SHAPE(N, ...)                                                                       \
  if constexpr (16 * FRAGMENTS == N && kSame<T, bf16>) { WF_TYPED("bf16", N, __VA_ARGS__) }    \
  if constexpr (16 * FRAGMENTS == N && kSame<T, f16>) { WF_TYPED("f16", N, __VA_ARGS__) }

  WF_SHAPE(32, 16, 17, 18, 19, 20, 21, 22)
  WF_SHAPE(64, 32, 33, 34, 35, 36, 37, 38)
  WF_SHAPE(96, 48, 49, 50, 51, 52, 53, 54)
  WF_SHAPE(128, 64, 65, 66, 67, 68, 69, 70)
  WF_SHAPE(160, 80, 81, 82, 83, 84, 85, 86)
  WF_SHAPE(192, 96, 97, 98, 99, 100, 101, 102)
  WF_SHAPE(224, 112, 113, 114, 115, 116, 117, 118)
  WF_SHAPE(256, 128, 129, 130, 131, 132, 133, 134)
  // clang-format on
}
