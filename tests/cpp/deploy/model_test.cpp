// An export of format 1, which is never made again: a Llama of one layer, with 32 tokens.

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <sstream>
#include <thread>

#include "tests/cpp/api/fixture.hpp"
#include "tests/cpp/deploy/pool.hpp"

namespace warpfit::test {
namespace {

using testing::HasSubstr;
using Ids = std::vector<int64_t>;
using Rows = std::vector<Ids>;

// What Transformers gives. 31 is the model's end token.
const Rows kPrompts{{3, 1, 4, 1, 5}, {9, 2}};
const Rows kGreedy{{30, 2, 18, 26, 31}, {0, 20, 9, 30, 2, 2, 30, 21, 2, 30}};
const Rows kPenalised{{30, 2, 18, 26, 31}, {0, 20, 3, 31}};
const Floats kFirstLogits{1.5524F, -1.1358F, 2.9085F};
const std::map<int64_t, double> kLikeliest{{30, 0.63737}, {2, 0.072616}, {8, 0.040409}};

wf_generate_options for_tokens(int64_t count) {
  wf_generate_options options{};
  options.max_new_tokens = count;
  return options;
}

class ModelTest : public RuntimeTest {
 protected:
  /// The tensors of one run on a prompt.
  struct Ports {
    explicit Ports(const Runtime& owner, const Ids& prompt = kPrompts[0])
        : runtime(owner), logits(owner, Floats(32)) {
      add("input_ids", kI64, {1, std::ssize(prompt)}, prompt);
      add("position", kI64, {1}, {0});
      add("starts", kI64, {1}, {0});
      add("keys.0", kF32, {1, 1, 256, 16}, Ids(2048));
      add("values.0", kF32, {1, 1, 256, 16}, Ids(2048));
      named.emplace_back("logits", logits.view({1, 32}));
    }

    void add(const char* name, wf_dtype dtype, const Ids& shape, const Ids& values) {
      const wf_device device = runtime.default_device();
      const size_t bytes = values.size() * sizeof(int64_t);
      void* data = memory.emplace_back(runtime.allocate(device, bytes)).get();
      runtime.copy(device, data, values.data(), bytes);
      named.emplace_back(name, Tensor(data, device, dtype, shape));
    }

    Runtime runtime;
    Array logits;
    std::vector<std::shared_ptr<void>> memory;
    Named named;
  };

  /// What the library says of a copy of the export in which one file is changed.
  std::string refusal_of(const std::string& file, const std::function<void(std::string&)>& change) {
    const std::filesystem::path copy = folder / "copy";
    std::filesystem::remove_all(copy);
    std::filesystem::copy(EXPORTED_DECODER, copy, std::filesystem::copy_options::recursive);
    std::string bytes = (std::ostringstream() << std::ifstream(copy / file).rdbuf()).str();
    change(bytes);
    std::ofstream(copy / file) << bytes;
    return failure(WF_ERROR_ARGUMENT,
                   [&] { runtime.model(copy).session().generate(kPrompts, for_tokens(1)); });
  }

  std::string refusal_of_plan(const std::string& from, const std::string& to) {
    return refusal_of("plan.json",
                      [&](std::string& text) { text.replace(text.find(from), from.size(), to); });
  }

  Runtime runtime = start(WF_MODE_DEFAULT);
  Model model = runtime.model(EXPORTED_DECODER);
};

TEST_F(ModelTest, RunsOnNamedTensorsAndThenReplays) {
  EXPECT_STREQ(wf_model_port(model.get(), 0)->axes[1], "tokens");
  EXPECT_EQ(wf_model_port(model.get(), 5)->role, WF_ROLE_INOUT);
  EXPECT_EQ(model.ports().size(), 6);
  Session session = model.session();
  const std::array moving{Ports(runtime), Ports(runtime), Ports(runtime), Ports(runtime)};
  EXPECT_EQ(model.output(moving[0].named, "logits").shape[1], 32);
  for (const Ports& ports : moving) {
    session.run(ports.named);
    Floats logits = ports.logits.read();
    logits.resize(kFirstLogits.size());
    EXPECT_THAT(logits, testing::Pointwise(testing::FloatNear(1e-4F), kFirstLogits));
  }
  EXPECT_GE(runtime.stats().graph_replays, 2);

  const auto refusal = [&](const Named& named) {
    return failure(WF_ERROR_ARGUMENT, [&] { session.run(named); });
  };
  Named named = moving[0].named;
  named[3].second = named[4].second;
  EXPECT_THAT(refusal(named), HasSubstr("cannot overlap"));
  named.erase(named.begin());
  EXPECT_THAT(refusal(named), HasSubstr("'input_ids' is missing"));
  named[0].first = "place";
  EXPECT_THAT(refusal(named), HasSubstr("no tensor 'place'. It has: input_ids, position"));
}

TEST_F(ModelTest, PromptsOfManyLengthsShareAFewGraphs) {
  const Ids lengths{13, 47, 14, 33, 20, 46, 15, 32, 21, 40, 16, 31, 24, 17, 45, 19};
  Session session = model.session();
  std::vector<Ports> runs;
  runs.reserve(lengths.size());
  for (const int64_t length : lengths) {
    Ids prompt(length);
    for (int64_t i = 0; i < length; ++i) prompt[i] = (i * i + length) % 31;
    runs.emplace_back(runtime, prompt);
  }
  for (const Ports& ports : runs) session.run(ports.named);
  // A card may take other kernels for some of these lengths.
  EXPECT_THAT(runtime.stats().graph_captures, testing::AllOf(testing::Ge(1), testing::Le(3)));
  EXPECT_GE(runtime.stats().graph_replays, lengths.size() - 3);

  for (const Ports& ports : runs) {
    const Floats replayed = ports.logits.read();
    // A region's first run makes plain calls.
    runtime.region(runtime.default_device()).run(std::vector<wf_tensor>{}, [&](void* /*stream*/) {
      session.run(ports.named);
    });
    EXPECT_THAT(ports.logits.read(), testing::Pointwise(testing::FloatNear(1e-5F), replayed));
  }
}

TEST_F(ModelTest, DecodingSharesAGraphBetweenCapacities) {
  Session session = model.session();
  EXPECT_EQ(session.generate({kPrompts[0]}, for_tokens(10)), Rows{kGreedy[0]});
  const wf_stats before = runtime.stats();
  for (const int64_t most : {290, 10, 290})
    EXPECT_EQ(session.generate({kPrompts[0]}, for_tokens(most)), Rows{kGreedy[0]});
  EXPECT_EQ(before.graph_captures, 1);
  EXPECT_EQ(runtime.stats().graph_captures, 1);
  EXPECT_GE(runtime.stats().graph_replays - before.graph_replays, 3 * (kGreedy[0].size() - 1));
}

TEST_F(ModelTest, ThreadsShareItsWeights) {
  std::vector<Rows> made(3);
  std::vector<std::jthread> threads;
  threads.reserve(made.size());
  for (Rows& rows : made)
    threads.emplace_back([&] { rows = model.session().generate(kPrompts, for_tokens(10)); });
  threads.clear();
  EXPECT_THAT(made, testing::Each(kGreedy));
}

TEST_F(ModelTest, TakesItsMemoryFromTheCaller) {
  Pool pool{runtime, {}, true};
  {
    Session session = model.session(pool.options());
    failure(WF_ERROR_OUT_OF_MEMORY, [&] { session.generate(kPrompts, for_tokens(10)); });
    pool.is_empty = false;
    EXPECT_EQ(session.generate(kPrompts, for_tokens(10)), kGreedy);
    EXPECT_EQ(pool.lent.size(), 2);
  }
  EXPECT_THAT(pool.lent, testing::IsEmpty());
}

TEST_F(ModelTest, CallbacksEndARowOrTheWholeCall) {
  Session session = model.session();
  const auto only_second = [](size_t row, int64_t /*token*/) { return row == 1; };
  EXPECT_EQ(session.generate(kPrompts, for_tokens(10), only_second), Rows({{30}, kGreedy[1]}));
  int steps = 0;
  EXPECT_EQ(session.generate(kPrompts, for_tokens(10), {}, [&] { return ++steps > 2; }),
            Rows({{30, 2}, {0, 20}}));
  const auto again = [&](size_t /*row*/, int64_t /*token*/) {
    return session.generate(kPrompts, for_tokens(1)).empty();
  };
  EXPECT_THAT(
      failure(WF_ERROR_ARGUMENT, [&] { session.generate(kPrompts, for_tokens(10), again); }),
      HasSubstr("the session is in use"));
  EXPECT_THAT(failure(WF_ERROR_ARGUMENT, [&] { session.generate(kPrompts, for_tokens(296)); }),
              HasSubstr("the model's limit of 300"));
  EXPECT_EQ(session.generate(kPrompts, for_tokens(10)), kGreedy);
}

TEST_F(ModelTest, AStepThatStartsEarlyChangesNoToken) {
  if (!has_cpu()) GTEST_SKIP() << "emulation needs the host back end";
  wf_runtime_options settings = options(WF_MODE_DEFAULT);
  settings.emulate = 1;
  const Runtime emulating(settings);
  Session early = emulating.model(EXPORTED_DECODER, {WF_CPU, 0}).session();
  EXPECT_EQ(early.generate(kPrompts, for_tokens(10)), kGreedy);
  wf_generate_options penalised = for_tokens(10);
  penalised.repetition_penalty = 5;
  EXPECT_EQ(early.generate(kPrompts, penalised), kPenalised);
  EXPECT_EQ(model.session().generate(kPrompts, penalised), kPenalised);

  // The step for the last token has already run when the call is cancelled.
  const uint64_t before = emulating.stats().graph_replays;
  int steps = 0;
  EXPECT_EQ(early.generate(kPrompts, for_tokens(10), {}, [&] { return ++steps > 4; }),
            Rows({{30, 2, 18, 26}, {0, 20, 9, 30}}));
  EXPECT_EQ(emulating.stats().graph_replays - before, 4);
}

TEST_F(ModelTest, AGraphOfTheCallersKeepsItsScratchMemory) {
  if (runtime.default_device().type != WF_CPU) GTEST_SKIP() << "a region has a stream of its own";
  Pool pool{runtime, {}};
  Session session = model.session(pool.options());
  Region region = runtime.region(runtime.default_device());
  const Ports ports(runtime);
  const auto run = [&] {
    region.run(std::vector<wf_tensor>{}, [&](void* /*stream*/) { session.run(ports.named); });
  };
  run();
  run();
  void* captured = pool.lent.begin()->first;
  session.generate(Rows(40, kPrompts[0]), for_tokens(1));
  EXPECT_EQ(pool.lent.size(), 3);
  EXPECT_TRUE(pool.lent.contains(captured));
  run();
  EXPECT_NEAR(ports.logits.read()[0], kFirstLogits[0], 1e-4F);
}

TEST_F(ModelTest, SamplesFromTheDistribution) {
  constexpr size_t kRows = 2000;
  Session session = model.session();
  wf_generate_options options = for_tokens(1);
  options.temperature = 2;
  options.top_k = 3;
  const Rows prompts(kRows, kPrompts[0]);
  const Rows drawn = session.generate(prompts, options);
  double total = 0;
  for (const auto& [token, chance] : kLikeliest) total += std::sqrt(chance);
  size_t seen = 0;
  for (const auto& [token, chance] : kLikeliest) {
    const auto count = std::ranges::count(drawn, Ids{token});
    EXPECT_NEAR(static_cast<double>(count) / kRows, std::sqrt(chance) / total, 0.04);
    seen += count;
  }
  EXPECT_EQ(seen, kRows);
  EXPECT_EQ(session.generate(prompts, options), drawn);
  options.seed = 1;
  EXPECT_NE(session.generate(prompts, options), drawn);
}

TEST_F(ModelTest, DamageIsNamed) {
  const auto shorten = [](std::string& bytes) { bytes.resize(bytes.size() - 4); };
  EXPECT_THAT(refusal_of("weights.safetensors", shorten), HasSubstr("it ends before"));
  EXPECT_THAT(refusal_of("weights.safetensors", [](std::string& bytes) { bytes[7] = 1; }),
              HasSubstr("is no safetensors file"));
  EXPECT_THAT(refusal_of("plan.json", shorten), HasSubstr("plan.json"));
  EXPECT_THAT(refusal_of("plan.json", [](std::string& text) { text.resize(65 << 20, ' '); }),
              HasSubstr("at most"));
  EXPECT_THAT(refusal_of("plan.json", [](std::string& text) { text.assign(1 << 20, '['); }),
              HasSubstr("plan.json"));
  EXPECT_THAT(refusal_of_plan(R"("version": 1)", R"("version": 2)"), HasSubstr("Upgrade warpfit"));
  EXPECT_THAT(refusal_of_plan(R"("buffer": 6)", R"("buffer": 600)"), HasSubstr("a view's buffer"));
  EXPECT_THAT(refusal_of_plan(R"("buffer": 6)", R"("buffer": 5)"), HasSubstr("writes to"));
  EXPECT_THAT(refusal_of_plan(R"("offset": 0)", R"("offset": 1)"), HasSubstr("leaves buffer"));
  EXPECT_THAT(refusal_of_plan("[32, 32]", "[32, 33]"), HasSubstr("has no f32[32, 33]"));
  EXPECT_THAT(refusal_of_plan(R"("matvec")", R"("../matvec")"), HasSubstr("is not a name"));
}

}  // namespace
}  // namespace warpfit::test
