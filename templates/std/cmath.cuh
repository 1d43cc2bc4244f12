// <cmath>. Both compilers have its functions without a header, but outside std.
#pragma once

#ifdef WF_HOST  // There these are macros, which std:: could not qualify.
#undef isfinite
#undef isinf
#undef isnan
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isnan(double x) { return __builtin_isnan(x); }
#endif

namespace std {
using ::abs, ::fabs, ::fmin, ::fmax, ::fma, ::fmod, ::floor, ::ceil, ::round, ::rint, ::trunc;
using ::exp, ::exp2, ::expm1, ::log, ::log2, ::log1p, ::pow, ::sqrt;
using ::isfinite, ::isinf, ::isnan;
using ::sin, ::cos, ::tan, ::atan2, ::tanh, ::erf, ::copysign;
}  // namespace std

#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#endif

#define M_E 2.71828182845904523536
#define M_LOG2E 1.44269504088896340736
#define M_LN2 0.69314718055994530942
#define M_PI 3.14159265358979323846
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440
