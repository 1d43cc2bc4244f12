// How the experts' templates lay out their rows: one for each pair of a token and an expert that it
// has chosen, sorted by expert. Each expert's rows are padded to whole blocks of 64, which is a
// warpgroup's slab and a step of the sum, so no instruction sees two experts.
//
//   offsets[e]    expert e's first block. No kernel touches the rows past the last offset.
//   tokens[row]   the row's token, or -1 in the padding, which is gathered as zeros
//   places[pair]  the pair's row, or -1 if it names no expert
#pragma once

constexpr int kBlockRows = 64;
