#include "runtime/plan/launch.hpp"

#include <algorithm>
#include <bit>
#include <vector>

#include "runtime/spec/fields.hpp"
#include "runtime/support/error.hpp"
#include "runtime/support/tensor_map.hpp"

namespace warpfit::core {
namespace {

constexpr std::array<int64_t, 3> kMaxGrid{INT32_MAX, 65535, 65535};
constexpr uint32_t kTensorMapAlignment = 64 / sizeof(uint64_t);

/// A member of the lists that has work to do.
struct Member {
  size_t index;
  int64_t first_block;
};

class ParamsWriter {
 public:
  explicit ParamsWriter(const StageCall& stage) : stage_(stage) {}

  void write(Launch& launch, std::span<const Member> members) {
    words_used_ = pointers_used_ = 0;
    for (const Field& field : stage_.stage.fields) {
      if (field.kind == Field::Kind::kTensorMap)
        put_tensor_map(stage_.declaration.tensor_maps[field.index]);
    }
    for (const Field& field : stage_.stage.fields) {
      if (field.per_member) {
        put_each(members, 0, [&](const Member& member) { put_of_member(field, member.index); });
      } else {
        put_field(field);
      }
    }
    // Unused places lie beyond every block, so the kernel's search never lands on them.
    put_each(members, INT64_MAX, [&](const Member& member) { put(member.first_block); });
    while (launch.tensor_maps != 0 && words_used_ % kTensorMapAlignment != 0) put(0);
    launch.params = {words_.data(), words_used_};
    launch.pointers = {pointers_.data(), pointers_used_};
  }

 private:
  void put(int64_t value) { words_[words_used_++] = static_cast<uint64_t>(value); }

  void put_address(intptr_t address, int64_t bytes, bool written, const std::string& name,
                   int argument = -1) {
    if (address != 0)
      pointers_[pointers_used_++] = {words_used_, written, bytes, name.c_str(), argument};
    put(address);
  }

  void put_tensor(uint8_t index, const BoundTensor& tensor) {
    const Parameter& parameter = stage_.declaration.parameters[index];
    put_address(reinterpret_cast<intptr_t>(tensor.data), tensor.bytes, parameter.is_written(),
                parameter.name, index);
    if (!parameter.strided) return;
    for (size_t axis = 0; axis + 1 < parameter.axes.size(); ++axis) put(tensor.strides[axis]);
  }

  void put_tensor_map(const TensorMap& map) {
    const Parameter& parameter = stage_.declaration.parameters[map.parameter];
    const BoundTensor& tensor = stage_.call.tensors[map.parameter];
    const Scope& scope = stage_.call.scope;
    const Dtype dtype = parameter.type(scope);
    TensorMapFields fields{};
    fields.rank = map.box.size();
    fields.swizzle = map.swizzled ? stage_.declaration.row_bytes(map, scope) : 0;
    fields.dtype = to_abi(dtype);
    for (size_t inner = 0; inner < fields.rank; ++inner) {
      const size_t axis = fields.rank - 1 - inner;
      fields.sizes[inner] = parameter.axes[axis].size(scope);
      fields.strides[inner] = (inner == 0 ? 1 : tensor.strides[axis]) * info(dtype).bytes;
      fields.box[inner] = map.box[axis](scope);
    }
    put_address(tensor.bytes == 0 ? 0 : reinterpret_cast<intptr_t>(tensor.data), tensor.bytes,
                parameter.is_written(), parameter.name, map.parameter);
    const auto words = std::bit_cast<std::array<int64_t, TensorMapFields::kWords>>(fields);
    for (const int64_t word : std::span(words).subspan(1)) put(word);
  }

  void put_field(const Field& field) {
    const Declaration& declaration = stage_.declaration;
    const Scope& scope = stage_.call.scope;
    switch (field.kind) {
      case Field::Kind::kTensor:
        return put_tensor(field.index, stage_.call.tensors[field.index]);
      case Field::Kind::kScalar:
        return put(scope[declaration.parameters[field.index].symbol]);
      case Field::Kind::kSymbol:
        return put(scope[field.index]);
      case Field::Kind::kWorkspace: {
        const Workspace& workspace = declaration.workspaces[field.index];
        return put_address(scope[workspace.symbol], stage_.workspace_sizes[field.index], true,
                           workspace.name);
      }
      case Field::Kind::kTensorMap:
      case Field::Kind::kBlock:
      case Field::Kind::kListBlock:
        return;
    }
  }

  void put_of_member(const Field& field, size_t member) {
    if (field.kind == Field::Kind::kSymbol) return put(stage_.call.scope.member_sizes[member]);
    put_tensor(field.index, stage_.call.member(field.index, member));
  }

  void put_each(std::span<const Member> members, int64_t padding, auto put_one) {
    std::ranges::for_each(members, put_one);
    for (size_t i = members.size(); i < stage_.stage.members; ++i) put(padding);
  }

  const StageCall& stage_;
  std::array<uint64_t, kMaxWords> words_;
  std::array<Pointer, kMaxWords> pointers_;
  uint32_t words_used_ = 0;
  uint32_t pointers_used_ = 0;
};

void submit_over_lists(const StageCall& stage, Launch& launch, Queue& queue) {
  Scope scope = stage.call.scope;
  const auto ragged = stage.declaration.symbols.ragged;
  std::vector<Member> members;
  int64_t blocks = 0;
  for (size_t index = 0; index < scope.member_sizes.size(); ++index) {
    if (ragged) scope[*ragged] = scope.member_sizes[index];
    const uint32_t own = grid_of(stage.stage, scope, launch.cluster)[0];
    if (own != 0) members.push_back({index, blocks});
    blocks += own;
  }
  if (blocks > kMaxGrid[0])
    fail(WF_ERROR_ARGUMENT, "the lists need {} blocks, too many for a grid", blocks);

  ParamsWriter writer(stage);
  for (std::span<const Member> rest = members; !rest.empty();) {
    const auto batch = rest.first(std::min(rest.size(), stage.stage.members));
    rest = rest.subspan(batch.size());
    const int64_t end = rest.empty() ? blocks : rest.front().first_block;
    launch.grid = {static_cast<uint32_t>(end - batch.front().first_block), 1, 1};
    writer.write(launch, batch);
    queue.submit(launch);
  }
}

}  // namespace

std::array<uint32_t, 3> grid_of(const Stage& stage, const Scope& scope, uint32_t cluster) {
  if (stage.condition(scope) == 0) return {};
  std::array<uint32_t, 3> grid{};
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    const int64_t blocks = stage.grid[axis](scope);
    if (blocks == 0) return {};
    if (blocks < 0 || blocks > kMaxGrid[axis]) {
      fail(WF_ERROR_ARGUMENT, "its grid needs {} = {} blocks along {}, where the limit is {}",
           stage.grid[axis].text(), blocks, "xyz"[axis], kMaxGrid[axis]);
    }
    grid[axis] = static_cast<uint32_t>(blocks);
  }
  if (cluster > 1 && grid[0] % cluster != 0) {
    fail(WF_ERROR_ARGUMENT, "its grid of {} blocks is not whole clusters of {}", grid[0], cluster);
  }
  return grid;
}

void submit_stage(const StageCall& stage, Launch launch, Queue& queue) {
  if (stage.stage.members != 0) return submit_over_lists(stage, launch, queue);
  launch.grid = grid_of(stage.stage, stage.call.scope, launch.cluster);
  if (launch.grid[0] == 0) return;
  ParamsWriter writer(stage);
  writer.write(launch, {});
  queue.submit(launch);
}

}  // namespace warpfit::core
