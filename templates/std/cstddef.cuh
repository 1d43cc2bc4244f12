// <cstddef>. Both compilers have these types without a header.
#pragma once

namespace std {
using ::size_t, ::ptrdiff_t;
using nullptr_t = decltype(nullptr);
}  // namespace std

#ifndef NULL
#define NULL nullptr
#endif
