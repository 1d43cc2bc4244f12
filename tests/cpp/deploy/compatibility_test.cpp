// What the first release wrote must stay readable. Change the code, never the files in version-1/.

#include <set>

#include "cache/maintenance.hpp"
#include "runtime/deploy/entry.hpp"
#include "runtime/plan/blueprint.hpp"
#include "runtime/spec/space.hpp"
#include "tests/cpp/cache/fixture.hpp"

namespace warpfit::cache {
namespace {

const fs::path kFiles = VERSION_1;
const Key kWinner = *Key::from_hex("b0a341db77c0e98ac4cacc89d3bf8c84");
const Key kCubin = *Key::from_hex("d76deaf2661f700b8fe05f5b580d9246");

class Version1 : public CacheTest {
 protected:
  /// A copy, since a look-up touches files, and a checkout's permissions may be any.
  void copy_cache() const {
    fs::create_directories(folder / "records");
    fs::copy(kFiles / "cache" / "records", folder / "records");
    for (const fs::path& each : {folder, folder / "records"}) {
      fs::permissions(each, fs::perms::owner_all);
    }
  }

  void expect_its_records(const fs::path& path, Store store) const {
    const Winner winner = store.find_winner(kWinner).value();
    EXPECT_EQ(winner.name, "scale");
    EXPECT_EQ(winner.device, "AMD EPYC x1");
    EXPECT_EQ(winner.call, "n~1024");
    EXPECT_EQ(winner.configuration, "ITEMS=1024");
    EXPECT_NEAR(winner.default_seconds / winner.seconds, 1.15, 0.01);
    EXPECT_THAT(store.find_kernel(winner.kernel).value().image, testing::HasSubstr("wf_scale"));
    EXPECT_EQ(store.find_kernel(kCubin).value().arch, "sm_90");
    EXPECT_THAT(store.find_kernel(kCubin).value().image, testing::StartsWith("\177ELF"));
    EXPECT_THAT(warnings, testing::IsEmpty());

    std::vector<std::string> problems;
    inspect(path, [&](const Finding& finding) { problems.push_back(finding.problem); });
    EXPECT_THAT(problems, testing::ElementsAre("", "", "", ""));
  }
};

TEST_F(Version1, ItsCacheOpens) {
  copy_cache();
  expect_its_records(folder, open());
}

TEST_F(Version1, ItsBundleOpens) {
  expect_its_records(kFiles / "kernels.wfb", open({kFiles / "kernels.wfb"}));
}

TEST_F(Version1, ItsWorkloadStillAsksForItsWinner) {
  const auto blueprint = core::Blueprint::open(kFiles / "scale.cu");
  const core::Declaration& declaration = blueprint.declaration;
  const auto calls = calls_of(declaration, core::read_workload(kFiles / "work.toml").at(0), {});
  ASSERT_EQ(calls.size(), 1);
  EXPECT_EQ(describe_variant(declaration, calls[0]->call().scope), "n~1024");
}

TEST_F(Version1, ItsLinesForTheBuiltInsStillAskForOneCallEach) {
  std::set<std::string> names;
  for (const core::Entry& entry : core::read_workload(kFiles / "builtins.toml")) {
    const auto blueprint = core::Blueprint::builtin(entry.name);
    EXPECT_EQ(calls_of(blueprint.declaration, entry, {}).size(), 1) << entry.place;
    names.insert(entry.name);
  }
  EXPECT_EQ(names.size(), 31);
}

}  // namespace
}  // namespace warpfit::cache
