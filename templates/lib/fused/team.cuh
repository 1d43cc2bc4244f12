// The threads that reduce one row of terms together.
#pragma once

#include "totals.cuh"

// Which way neighbouring threads, and the VEC lanes of each, run through memory.
enum Direction {
  kAlongRows,   // They hold neighbouring terms of one row.
  kAcrossRows,  // They hold the same term of neighbouring rows.
};

// A total as something that can be shuffled, or lie in shared memory.
template <typename Total>
struct Words {
  static constexpr int kCount = sizeof(Total) / 4;
  static_assert(kCount <= 6, "a workspace has room for no more");
  i32 of[kCount];

  static __forceinline__ Words from(const Total& total) {
    Words words;
    memcpy(&words, &total, sizeof(words));
    return words;
  }
  __forceinline__ Total total() const {
    Total result;
    memcpy(&result, this, sizeof(result));
    return result;
  }
};

// A block has TEAMS teams of MEMBERS threads. With PARTS above 1, that many blocks along y share
// each row: one launch has them `publish` their totals, and a later one can `collect` those.
template <Direction DIRECTION, int VEC, int MEMBERS, int TEAMS, int PARTS, typename Index>
class Team {
  static constexpr bool kAlong = DIRECTION == kAlongRows;
  static constexpr int kTerms = kAlong ? VEC : 1, kRows = kAlong ? 1 : VEC;

 public:
  // Teams past the end repeat the last row, to keep in step at barriers, and must write nothing.
  __forceinline__ Team(Index rows, Index terms) : rows_(rows), terms_(terms) {
    const Index wanted = (Index(blockIdx.x) * TEAMS + team()) * kRows;
    live = wanted < rows;
    row = live ? wanted : rows - kRows;
  }

  Index row;
  bool live;

  __forceinline__ bool leads() const { return live && member() == 0 && blockIdx.y == 0; }

  template <typename Visit>
  __forceinline__ void each(Visit visit) const {
    constexpr int kStep = PARTS * MEMBERS * kTerms;
    const Index first = (Index(PARTS > 1 ? blockIdx.y : 0) * MEMBERS + member()) * kTerms;
    // Every thread makes the same number of whole steps, so the compiler can often count them.
    const Index whole = terms_ / kStep;
#if WF_SM
#pragma unroll 4
#endif
    for (Index step = 0; step < whole; ++step) visit(first + step * kStep);
    if (terms_ % kStep != 0 && first + whole * kStep < terms_) visit(first + whole * kStep);
  }

  // As `each`, but all members make every step. Past the end they repeat the last terms, and are
  // told that those are not their own.
  template <typename Visit>
  __forceinline__ void in_step(Visit visit) const {
#if WF_SM
#pragma unroll 4
#endif
    for (Index start = 0; start < terms_; start += MEMBERS * kTerms) {
      const Index own = start + member() * kTerms;
      visit(min(own, terms_ - kTerms), live && own < terms_);
    }
  }

  // Within `in_step`, the totals up to each lane's term. `earlier` keeps that of the steps so far.
  template <typename Total, typename Terms>
  __forceinline__ auto running(Lanes<Total, VEC>& earlier, const Terms& terms) const {
    static_assert(MEMBERS <= (kAlong ? 32 : 1));
    if constexpr (!kAlong) {
      add(earlier, terms);
      return first(earlier);
    } else {
      Total before = earlier.of[0], own;
      WF_UNROLL
      for (int lane = 0; lane < VEC; ++lane) own.add(in_lane(terms, lane));
      if constexpr (MEMBERS > 1) {
        WF_UNROLL
        for (int back = 1; back < MEMBERS; back *= 2) {
          const Total lower = held_by(own, member() - back);
          if (member() >= back) own.merge(lower);
        }
        const Total lower = held_by(own, member() - 1);
        if (member() > 0) before.merge(lower);
        own = held_by(own, MEMBERS - 1);
      }
      earlier.of[0].merge(own);
      return by_lane<VEC>(
          [&](int lane) { return before.add(in_lane(terms, lane)), before.first(); });
    }
  }

  // The whole team's total, in every member.
  template <typename Total>
  __forceinline__ auto merged(const Lanes<Total, VEC>& own) const {
    if constexpr (kAlong) {
      Total total = own.of[0];
      WF_UNROLL
      for (int lane = 1; lane < VEC; ++lane) total.merge(own.of[lane]);
      return merged_along(total);
    } else {
      return merged_across(own);
    }
  }

  template <typename Total>
  __forceinline__ void publish(const Lanes<Total, VEC>& own, i32* parts) const {
    const auto total = merged(own);
    if (!live || member() != 0) return;
    WF_UNROLL
    for (int word = 0; word < Words<Total>::kCount; ++word) {
      write<kRows>(slot(parts, blockIdx.y, word), by_lane<kRows>([&](int lane) {
                     return Words<Total>::from(in_lane(total, lane)).of[word];
                   }));
    }
  }

  template <typename Total>
  __forceinline__ auto collect(i32* parts) const {
    Lanes<Total, VEC> own;
    for (int part = member(); part < PARTS; part += MEMBERS) {
      WF_UNROLL
      for (int lane = 0; lane < kRows; ++lane) {
        Words<Total> words;
        WF_UNROLL
        for (int word = 0; word < words.kCount; ++word)
          words.of[word] = slot(parts, part, word)[lane];
        own.of[lane].merge(words.total());
      }
    }
    return merged(own);
  }

 private:
  static __forceinline__ int member() { return kAlong ? threadIdx.x : threadIdx.y; }
  static __forceinline__ int team() { return kAlong ? threadIdx.y : threadIdx.x; }

  // Neighbouring threads get neighbouring words.
  __forceinline__ i32* slot(i32* parts, int part, int word) const {
    const i64 within = kAlong ? i64{row} * PARTS + part : i64{part} * rows_ + row;
    return parts + i64{word} * PARTS * rows_ + within;
  }

  template <typename Total>
  static __forceinline__ Total held_by(const Total& total, int which) {
    auto words = Words<Total>::from(total);
    WF_UNROLL
    for (i32& word : words.of) word = __shfl_sync(~0u, word, max(which, 0), MEMBERS);
    return words.total();
  }

  // Both of a pair merge in the same order, so that they agree to the last bit.
  template <int WIDTH, typename Total>
  static __forceinline__ Total merged_in_warp(Total total) {
    WF_UNROLL
    for (int flip = 1; flip < WIDTH; flip *= 2) {
      auto words = Words<Total>::from(total);
      WF_UNROLL
      for (i32& word : words.of) word = __shfl_xor_sync(~0u, word, flip);
      const Total other = words.total();
      const bool is_later = threadIdx.x & flip;
      const Total later = is_later ? total : other;
      if (is_later) total = other;
      total.merge(later);
    }
    return total;
  }

  template <typename Total>
  static __forceinline__ Total merged_along(Total total) {
    constexpr int kWarps = MEMBERS / 32;
    total = merged_in_warp<(MEMBERS < 32 ? MEMBERS : 32)>(total);
    if constexpr (kWarps > 1) {
      __shared__ Words<Total> of_warp[TEAMS][kWarps];
      __syncthreads();  // The last reduction may still be reading.
      if (member() % 32 == 0) of_warp[team()][member() / 32] = Words<Total>::from(total);
      __syncthreads();
      total = merged_in_warp<kWarps>(of_warp[team()][member() % kWarps].total());
    }
    return total;
  }

  // The words of shared memory that each thread has for merges across rows, of any kind of total.
  static constexpr int kRoom = VEC == 1 || MEMBERS * TEAMS > 512 ? 6 : 12;

  static __forceinline__ i32& in_room(int word, int of_member) {
    __shared__ i32 words[kRoom][MEMBERS][TEAMS];
    return words[word][of_member][team()];
  }

  // A barrier costs more than a merge. So as many lanes as fit go up one tree together, in which a
  // member merges eight totals.
  template <typename Total>
  static __forceinline__ Lanes<Total, VEC> merged_across(Lanes<Total, VEC> totals) {
    if constexpr (MEMBERS > 1) {
      constexpr int kWords = Words<Total>::kCount, kFitting = kRoom / kWords;
      constexpr int kMost = kFitting >= 8 ? 8 : kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1;
      constexpr int kAtOnce = kMost < VEC ? kMost : VEC;
      const auto put = [](int lane, int of_member, const Total& total) {
        const auto words = Words<Total>::from(total);
        WF_UNROLL
        for (int i = 0; i < kWords; ++i) in_room(lane * kWords + i, of_member) = words.of[i];
      };
      const auto get = [](int lane, int of_member) {
        Words<Total> words;
        WF_UNROLL
        for (int i = 0; i < kWords; ++i) words.of[i] = in_room(lane * kWords + i, of_member);
        return words.total();
      };
      WF_UNROLL
      for (int first = 0; first < VEC; first += kAtOnce) {
        __syncthreads();  // The last merge may still be reading.
        WF_UNROLL
        for (int lane = 0; lane < kAtOnce; ++lane) put(lane, member(), totals.of[first + lane]);
        WF_UNROLL
        for (int count = MEMBERS; count > 1; count /= 8) {
          const int left = (count + 7) / 8;
          __syncthreads();
          for (u32 job = member(); job < kAtOnce * left; job += MEMBERS) {
            const int lane = job / left, own = job % left;
            Total total = get(lane, own);
            WF_UNROLL
            for (int step = left; step < count; step += left) total.merge(get(lane, own + step));
            put(lane, own, total);
          }
        }
        __syncthreads();
        WF_UNROLL
        for (int lane = 0; lane < kAtOnce; ++lane) totals.of[first + lane] = get(lane, 0);
      }
    }
    return totals;
  }

  Index rows_, terms_;
};
