#include "cache/maintenance.hpp"
#include "tests/cpp/cache/fixture.hpp"

namespace warpfit::cache {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Bundles = CacheTest;

std::vector<std::string> problems_of(const fs::path& path) {
  std::vector<std::string> problems;
  inspect(path, [&](const Finding& finding) {
    if (!finding.problem.empty()) problems.push_back(finding.problem);
  });
  return problems;
}

TEST_F(Bundles, EveryRecordIsFound) {
  std::multimap<int, Record> records;
  for (int number = 0; number < 300; ++number) records.emplace(number, kernel_of(number, number));
  records.emplace(7, winner_of(8));
  Store store = open({bundle("many.wfb", records)});
  for (int number = 0; number < 300; ++number) {
    EXPECT_EQ(store.find_kernel(key_of(number)), kernel_of(number, number));
  }
  EXPECT_EQ(store.find_winner(key_of(7)), winner_of(8));
  EXPECT_EQ(store.find_winner(key_of(8)), std::nullopt);
}

TEST_F(Bundles, OneThatCannotBeUsedIsRefusedWithTheCause) {
  const fs::path path = bundle("a.wfb", {{1, kernel_of(1)}});
  const std::string bytes = contents(path);
  const auto opening = [&](const std::string& changed) {
    return [&, changed] {
      overwrite(path, changed);
      open({path});
    };
  };
  EXPECT_THAT(opening(std::string(bytes).replace(8, 1, "\x03")),
              throws<NewerFormat>("newer warpfit: it has format 3"));
  EXPECT_THAT(opening(std::string(bytes).replace(12, 4, "\xFF\xFF\xFF\xFF")),
              throws<Damaged>("limit of 1000000 records"));
  EXPECT_THAT(opening(bytes.substr(0, bytes.size() - 1)), throws<Damaged>("its length"));
  EXPECT_THAT(opening("version https://git-lfs"), throws<Damaged>("not a warpfit bundle"));
  EXPECT_THAT([&] { open({scratch / "absent.wfb"}); }, throws<Error>("absent.wfb: No such file"));
}

TEST_F(Bundles, NoFlippedBitGoesUnnoticed) {
  const fs::path path = bundle("a.wfb", {{1, kernel_of(1, 4)}, {2, kernel_of(2, 4)}});
  const std::string bytes = contents(path);
  ASSERT_THAT(problems_of(path), IsEmpty());
  for (size_t i = 0; i < bytes.size(); ++i) {
    std::string flipped = bytes;
    flipped[i] = static_cast<char>(flipped[i] ^ (1 << i % 8));
    overwrite(path, flipped);
    try {
      EXPECT_EQ(problems_of(path).size(), 1) << i;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("a.wfb"));
    }
  }
}

TEST_F(Bundles, OneInUseSurvivesItsReplacementAndItsTruncation) {
  Store replaced = open({bundle("a.wfb", {{1, kernel_of(1)}})});
  Store truncated = open({bundle("a.wfb", {{1, kernel_of(2)}})});
  fs::resize_file(scratch / "a.wfb", 0);
  EXPECT_EQ(replaced.find_kernel(key_of(1)), kernel_of(1));
  EXPECT_EQ(truncated.find_kernel(key_of(1)), std::nullopt);
}

TEST_F(Bundles, AFailedWriteLeavesTheOldOneAndNoLitter) {
  const fs::path path = bundle("a.wfb", {{1, kernel_of(1)}});
  EXPECT_THROW(Bundle::write(path, {{key_of(2)}}, [](RecordId) { return "no record"; }), Damaged);
  EXPECT_EQ(open({path}).find_kernel(key_of(1)), kernel_of(1));
  EXPECT_THAT(files_in(scratch), ElementsAre(path));
}

TEST_F(Bundles, AnotherKindOfFileIsNotReplaced) {
  overwrite(scratch / "work.toml", "# mine");
  EXPECT_THAT([&] { bundle("work.toml", {}); }, throws<Error>("is not a bundle"));
  EXPECT_EQ(contents(scratch / "work.toml"), "# mine");
}

TEST_F(Bundles, MergingKeepsTheFirstOfAKeyAndMayReplaceASource) {
  open().publish(key_of(1), kernel_of(10));
  open().publish(key_of(2), kernel_of(2));
  const fs::path first = bundle("a.wfb", {{1, kernel_of(1)}, {5, winner_of(2)}});
  merge(std::vector{first, folder}, first);
  fs::remove_all(folder);
  Store store = open({first});
  EXPECT_EQ(store.find_kernel(key_of(1)), kernel_of(1));
  EXPECT_EQ(store.find_kernel(key_of(2)), kernel_of(2));
  EXPECT_EQ(store.find_winner(key_of(5)), winner_of(2));
}

TEST_F(Bundles, AWinnerWithoutItsKernelIsAProblemAndIsNotMerged) {
  const fs::path path = bundle("a.wfb", {{5, winner_of(2)}});
  EXPECT_THAT(problems_of(path), ElementsAre(HasSubstr("lacks the kernel")));
  merge(std::vector{path}, path);
  EXPECT_THAT(Bundle(path).ids(), IsEmpty());
}

}  // namespace
}  // namespace warpfit::cache
