#pragma once

#include "runtime/spec/declaration.hpp"

// An entry point takes one struct of 8-byte words, which holds the stage's fields in order:
//
//   a tensor              its address, then its leading strides if it is strided
//   a scalar or a symbol  its value
//   a per-member field    Stage::members of them
//
// Tensor maps come before all those, since they are aligned to 64 bytes, and so is then the end.
// A stage over lists ends with Stage::members more: the first block of each member, counted over
// the whole list. generate.cpp writes that struct, and plan/launch.cpp fills it.
namespace warpfit::core {

inline constexpr size_t kMaxWords = 4096 / 8;

/// Finds the stage's kernel in the text and matches its parameters to the declaration by name.
void connect_kernel(Stage& stage, const Declaration& declaration, const TemplateText& text,
                    const Tokens& launch);

/// Reads `space::kernel<A, B>(arguments)` from a launch line. Only the kernel's name is required.
void read_callee(Stage& stage, Tokens& launch);

}  // namespace warpfit::core
