#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/dispatch/runtime.hpp"
#include "runtime/dispatch/variant_table.hpp"

namespace warpfit::core {

/// A blueprint in a runtime: the thing that is called. Its methods are those of warpfit.h.
class Template {
 public:
  using Args = std::span<const wf_arg>;

  Template(std::shared_ptr<Runtime> runtime, Blueprint blueprint);

  [[nodiscard]] const Blueprint& blueprint() const { return blueprint_; }
  [[nodiscard]] Runtime& runtime() const { return *runtime_; }
  [[nodiscard]] Variant& variant(const Call& call) { return variants_[call]; }

  void call(Args args, const wf_call_options& options);
  [[nodiscard]] wf_output output(Args args, size_t index) const;
  [[nodiscard]] std::string configurations(Args args);
  [[nodiscard]] std::string selected(Args args);
  void compile(Args args, const std::string& arch);
  [[nodiscard]] wf_verdict contest(Args args, const wf_contest& contest);

 private:
  std::shared_ptr<Runtime> runtime_;
  Blueprint blueprint_;
  VariantTable variants_;
  uint64_t serial_;  ///< Unlike its address, never that of a later template.
};

}  // namespace warpfit::core
