#include "cache/maintenance.hpp"
#include "tests/cpp/cache/fixture.hpp"

namespace warpfit::cache {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

class Artifacts : public CacheTest {
 protected:
  static std::vector<std::string> programs(Store& store, const std::string& topic = "topic") {
    std::vector<std::string> found;
    for (const Artifact& program : store.find_programs(topic)) found.push_back(program.data);
    return found;
  }

  fs::path write_legacy(const std::string& name, const std::string& text) const {
    const fs::path path = folder / name;
    fs::create_directories(path.parent_path());
    fs::create_directories(folder / "records");
    for (const fs::path& each : {folder, folder / "records", path.parent_path()})
      fs::permissions(each, fs::perms::owner_all);
    overwrite(path, text);
    return path;
  }
};

TEST_F(Artifacts, ATopicListsItsOwnProgramsOnceAndTheLatestFirst) {
  for (const char* data : {"a", "b", "a", "c"}) open().add_program("topic", data);
  open().add_program("other", "d");
  Store store = open();
  EXPECT_THAT(programs(store), ElementsAre("c", "b", "a"));
  EXPECT_THAT(programs(store, "absent"), IsEmpty());
}

TEST_F(Artifacts, TheOldestProgramsOfAFullTopicGo) {
  Store store = open();
  for (size_t i = 0; i < kMaxProgramsPerTopic + 2; ++i)
    store.add_program("topic", std::to_string(i));
  EXPECT_EQ(programs(store).size(), kMaxProgramsPerTopic);
  EXPECT_EQ(programs(store).back(), "2");
}

TEST_F(Artifacts, ProgramsStayInMemoryIfTheFolderWillNotTakeThem) {
  overwrite(folder, "a file");
  Store store = open();
  store.add_program("topic", "a");
  store.add_program("topic", "b");
  EXPECT_THAT(programs(store), ElementsAre("b", "a"));
}

TEST_F(Artifacts, MergingKeepsEveryProgramAndTheFirstVerdict) {
  std::vector<fs::path> sources;
  for (const char* word : {kTemplateWins, kLibraryWins}) {
    folder = sources.emplace_back(scratch / word);
    open().add_program("topic", word);
    open().publish({kVerdict, "product", word});
  }
  merge(sources, scratch / "all.wfb");
  folder = scratch / "later";
  Store store = open({scratch / "all.wfb"});
  store.add_program("topic", "later");
  EXPECT_THAT(programs(store), UnorderedElementsAre("later", kTemplateWins, kLibraryWins));
  EXPECT_EQ(store.publish({kVerdict, "product", kLibraryWins}).data, kTemplateWins);
  // The first release calls such a bundle newer, and not damaged.
  EXPECT_EQ(contents(scratch / "all.wfb")[8], 2);
}

TEST_F(Artifacts, TheyAreEvictedLikeAnyRecord) {
  Store store = open({}, 16 << 10);
  for (int i = 0; i < 20; ++i) store.publish({kSource, std::to_string(i), "text"});
  EXPECT_LE(files_in(folder / "records").size(), 4);
}

TEST_F(Artifacts, ThoseOfTheFirstReleaseAreReadWhereTheyLie) {
  const fs::path source = write_legacy("generated/fused_a.cu", "code");
  write_legacy("generated/fused_a_1.winner", kLibraryWins);
  write_legacy("generated/fused_a_2.winner", "libr");
  EXPECT_EQ(open().find_artifact(kSource, "fused_a").value().data, "code");
  EXPECT_EQ(open().find_artifact(kVerdict, "fused_a_1").value().data, kLibraryWins);
  EXPECT_EQ(open().find_artifact(kVerdict, "fused_a_2"), std::nullopt);
  EXPECT_EQ(open().find_artifact(kVerdict, "fused_a"), std::nullopt);

  // Such a file has no checksum, so a record outranks it.
  open().publish({kSource, "fused_a", "right code"});
  EXPECT_EQ(open().find_artifact(kSource, "fused_a").value().data, "right code");
  EXPECT_EQ(contents(source), "code");

  fs::permissions(source.parent_path(), fs::perms::all);
  EXPECT_EQ(open().find_artifact(kVerdict, "fused_a_1"), std::nullopt);
}

}  // namespace
}  // namespace warpfit::cache
