// What a `tma` line declares. The runtime defines it, outside all namespaces.
#pragma once

// Take it by reference. SWIZZLE is a row's bytes, or 0 for none.
template <typename T, int SWIZZLE, int... BOX>
struct TensorMap;
