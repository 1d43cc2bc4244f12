// Values of neighbouring elements, in any type. They mix freely with single values, which stand for
// every lane, so that a generated kernel reads like the formula that it came from.
#pragma once

template <typename A, typename B>
constexpr bool kSame = false;
template <typename T>
constexpr bool kSame<T, T> = true;

template <bool FIRST, typename A, typename B>
struct Either {
  using Type = B;
};
template <typename A, typename B>
struct Either<true, A, B> {
  using Type = A;
};
template <bool FIRST, typename A, typename B>
using Select = typename Either<FIRST, A, B>::Type;

template <typename T, int N>
struct Lanes {
  T of[N];

  Lanes() = default;
  __forceinline__ Lanes(T each) {
    WF_UNROLL
    for (int lane = 0; lane < N; ++lane) of[lane] = each;
  }
};

template <typename T>
constexpr int kLanes = 0;
template <typename T, int N>
constexpr int kLanes<Lanes<T, N>> = N;

template <typename... Ts>
concept AnyLanes = (kLanes<Ts> + ...) > 0;

template <typename T>
__forceinline__ T in_lane(const T& value, int lane) {
  return value;
}
template <typename T, int N>
__forceinline__ T in_lane(const Lanes<T, N>& values, int lane) {
  return values.of[lane];
}

template <int N, typename Compute>
__forceinline__ auto by_lane(Compute compute) {
  Lanes<decltype(compute(0)), N> result;
  WF_UNROLL
  for (int lane = 0; lane < N; ++lane) result.of[lane] = compute(lane);
  return result;
}

// Defines `name` for operands of which one or more are Lanes.
#define WF_LANEWISE(name)                                            \
  template <typename... Ts>                                          \
    requires AnyLanes<Ts...>                                         \
  __forceinline__ auto name(const Ts&... operands) {                 \
    return by_lane<(kLanes<Ts> | ...)>(                              \
        [&](int lane) { return name(in_lane(operands, lane)...); }); \
  }

#define WF_OPERATOR(op)                                                  \
  template <typename A, typename B>                                      \
    requires AnyLanes<A, B>                                              \
  __forceinline__ auto operator op(const A& a, const B& b) {             \
    return by_lane<(kLanes<A> | kLanes<B>)>(                             \
        [&](int lane) { return in_lane(a, lane) op in_lane(b, lane); }); \
  }
// clang-format off
WF_OPERATOR(+) WF_OPERATOR(-) WF_OPERATOR(*) WF_OPERATOR(/) WF_OPERATOR(&&) WF_OPERATOR(||)
WF_OPERATOR(<) WF_OPERATOR(<=) WF_OPERATOR(>) WF_OPERATOR(>=) WF_OPERATOR(&) WF_OPERATOR(|)
WF_OPERATOR(^)
#undef WF_OPERATOR
    // clang-format on

    template <typename T>
    constexpr bool kIsFloat = kSame<T, f32> || kSame<T, f16> || kSame<T, bf16>;

// The type in which elements of a T are computed.
template <typename T>
using Wide = Select<kIsFloat<T>, f32, Select<kSame<T, bool>, bool, i64>>;

// The value that a tensor of T would hold.
template <typename T, typename From>
__forceinline__ auto as(const From& value) {
  if constexpr (kLanes<From> > 0) {
    return by_lane<kLanes<From>>([&](int lane) { return as<T>(value.of[lane]); });
  } else if constexpr (kIsFloat<T>) {
    return f32(T(f32(value)));
  } else {
    // A float goes the way that it does in PyTorch, which shows where it is out of range.
    using Between = Select<kSame<From, f32> && !kSame<T, u8> && !kSame<T, i64>, i32, i64>;
    return Wide<T>(T(Select<kSame<T, bool>, From, Between>(value)));
  }
}

// ---- Memory ----

// Before 12.9, NVRTC's builtin takes a type that has not been instantiated yet for one of size 0.
template <typename To, typename From>
__forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, from);
}

// N elements as the fewest accesses.
template <typename T, int N, int BYTES = sizeof(T) * N>
struct Run {
  using Access =
      Select<(BYTES >= 16), uint4,
             Select<BYTES == 8, uint2, Select<BYTES == 4, u32, Select<BYTES == 2, u16, u8>>>>;
  static constexpr int kAccesses = BYTES / sizeof(Access);

  struct Elements {
    T of[N];
  };
  Access accesses[kAccesses];
};

// No kernel reads a tensor that it writes, so loads may move above stores.
template <int N, typename T>
__forceinline__ auto read_as_stored(const T* from) {
  Run<T, N> run;
  WF_UNROLL
  for (int i = 0; i < run.kAccesses; ++i) {
    run.accesses[i] = __ldg(reinterpret_cast<const typename Run<T, N>::Access*>(from) + i);
  }
  return bit_cast<typename Run<T, N>::Elements>(run);
}

template <int N, typename T>
__forceinline__ Lanes<Wide<T>, N> read(const T* from) {
  const auto elements = read_as_stored<N>(from);
  return by_lane<N>([&](int lane) { return Wide<T>(elements.of[lane]); });
}

template <typename T>
__forceinline__ Wide<T> read(const T* from) {
  if constexpr (kSame<T, f32>) return __ldg(from);
  return read<1>(from).of[0];
}

template <int N>
__forceinline__ Lanes<f32, N> read_shared(const f32* from) {
  static_assert(N <= 4);
  using Access = typename Run<f32, N>::Access;
#if !WF_SM
  wf_host_check_alignment(from, sizeof(Access));
#endif
  const Access access = *reinterpret_cast<const Access*>(from);
  const auto elements = bit_cast<typename Run<f32, N>::Elements>(access);
  return by_lane<N>([&](int lane) { return elements.of[lane]; });
}

template <int N, typename T>
__forceinline__ Lanes<Wide<T>, N> gather(const T* from, i64 step) {
  return by_lane<N>([&](int lane) { return read(from + lane * step); });
}

template <int N = 1, typename T, typename Values>
__forceinline__ void write(T* to, const Values& values) {
  typename Run<T, N>::Elements elements;
  WF_UNROLL
  for (int lane = 0; lane < N; ++lane) elements.of[lane] = T(in_lane(values, lane));
  const auto run = bit_cast<Run<T, N>>(elements);
  WF_UNROLL
  for (int i = 0; i < run.kAccesses; ++i) {
    auto* address = reinterpret_cast<typename Run<T, N>::Access*>(to) + i;
#if !WF_SM
    wf_host_check_alignment(address, sizeof(*address));
#endif
    *address = run.accesses[i];
  }
}

// `offset(lane)` says where each lane goes.
template <int N, typename T, typename Values, typename Offset>
__forceinline__ void scatter(T* to, const Values& values, Offset offset) {
  WF_UNROLL
  for (int lane = 0; lane < N; ++lane) to[offset(lane)] = T(in_lane(values, lane));
}
