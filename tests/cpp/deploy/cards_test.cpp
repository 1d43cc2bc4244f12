// Every built-in has a configuration for every card, at all the sizes that the Python ops send.
// The compiler bounds static shared memory, by the same 48 KiB on all of them.

#include <gmock/gmock.h>

#include <set>

#include "runtime/backend/cuda/cuda.hpp"
#include "runtime/deploy/entry.hpp"
#include "runtime/plan/blueprint.hpp"
#include "runtime/spec/space.hpp"

namespace warpfit::core {
namespace {

struct Card {
  const char* name;
  const char* arch;
  int64_t shared_kib;
};

class Cards : public testing::TestWithParam<Card> {
 protected:
  /// `sizes` is the inside of a workload's line, and lacks only `Elem`.
  static void expect_fit(const Blueprint& blueprint, const std::string& sizes,
                         std::initializer_list<const char*> dtypes = {"f32", "f16"}) {
    const Target target = cuda::offline_target(GetParam().arch);
    ASSERT_EQ(target.shared_bytes, GetParam().shared_kib * 1024);
    for (const char* dtype : dtypes) {
      const std::string line = fmt::format(R"(any.size = {{ {}, Elem = "{}" }})", sizes, dtype);
      const auto calls = calls_of(blueprint.declaration, parse_workload(line, "line").at(0), {});
      const Scope& scope = calls.at(0)->call().scope;
      ASSERT_NO_THROW(search_space(blueprint.declaration, scope, target)) << line;
    }
  }
};

TEST_P(Cards, HoldTheDeltaRuleAtEveryWidthOfAHead) {
  for (const char* name : {"delta_rule", "delta_rule_backward"}) {
    const Blueprint blueprint = Blueprint::builtin(name);
    for (const int key : {8, 32, 64, 96, 128, 192, 248, 255, 256}) {
      for (int value = 8; value <= 256; value += 8) {
        expect_fit(blueprint, fmt::format(R"(batch = 1, length = 64, GROUPS = 1, HEADS = 1, )"
                                          R"(KEY = {}, VALUE = {}, Rate = "f32")",
                                          key, value));
      }
    }
  }
}

TEST_P(Cards, HoldTheLossAtEveryVocabulary) {
  const Blueprint blueprint = Blueprint::builtin("cross_entropy");
  for (int64_t classes = 1; classes < 4'000'000; classes += classes / 8 + 1) {
    expect_fit(blueprint,
               fmt::format(R"(rows = 1, COLS = {}, Label = "i64", HAS_DLOGITS = 1)", classes));
  }
}

TEST_P(Cards, HoldAnAdaptersProductsAtEveryRank) {
  const Blueprint blueprint = Blueprint::builtin("_low_rank_reduce");
  // Only bf16 is split in two pieces, and Turing has no tensor cores for it.
  const int pieces = GetParam().arch == std::string("sm_75") ? 1 : 2;
  for (const int rows : {1, 4096}) {
    for (int rank = 1; rank <= 64; ++rank) {
      expect_fit(blueprint,
                 fmt::format(R"(rows = {}, COLS = 64, RANK = {}, Small = "f32", PIECES = {}, )"
                             R"(Narrow = "f32", LAYERS = {}, HAS_SMALL = 1, HAS_T = 1, )"
                             "HAS_S = 1, HAS_DB = 1",
                             rows, rank, pieces, pieces),
                 {"f16"});
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Cards,
                         testing::Values(Card{"T4", "sm_75", 64}, Card{"A100", "sm_80", 163},
                                         Card{"RTX4090", "sm_89", 99}, Card{"H100", "sm_90", 227},
                                         Card{"B200", "sm_100", 227},
                                         Card{"RTX5090", "sm_120", 99}),
                         [](const auto& each) { return each.param.name; });

TEST(BuiltIns, NoOthersAskForDynamicSharedMemory) {
  std::set<std::string> names;
  for (const std::string& name : Blueprint::builtin_names()) {
    const Blueprint blueprint = Blueprint::builtin(name);
    if (!blueprint.declaration.tensor_maps.empty()) continue;  // Those are for Hopper alone.
    for (const Stage& stage : blueprint.declaration.stages) {
      if (!stage.shared.symbols().empty() || stage.shared({}) != 0) names.insert(name);
    }
  }
  EXPECT_THAT(names, testing::ElementsAre("_low_rank_reduce", "cross_entropy", "delta_rule",
                                          "delta_rule_backward"));
}

}  // namespace
}  // namespace warpfit::core
