// A chat with an exported decoder. Each line of the input is a question.
//
//     chat FOLDER [TEMPERATURE]

#include <pytorch/tokenizers/hf_tokenizer.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <warpfit/warpfit.hpp>

namespace {

constexpr int64_t kLongestAnswer = 512;

template <typename T>
T value_of(tokenizers::Result<T> result) {
  if (!result.ok()) throw std::runtime_error("the tokenizer cannot read this text");
  return std::move(result.get());
}

void chat(const std::string& folder, double temperature) {
  warpfit::Session session = warpfit::Runtime().model(folder).session();
  tokenizers::HFTokenizer tokenizer;
  std::ifstream file(folder + "/chat.json");
  if (!file || tokenizer.load(folder) != tokenizers::Error::Ok)
    throw std::runtime_error(folder + " has no chat template, or no BPE tokenizer");
  const nlohmann::json turns = nlohmann::json::parse(file);
  const std::vector<int64_t> ends = turns.at("end_tokens");

  wf_generate_options options{};
  options.max_new_tokens = kLongestAnswer;
  options.temperature = temperature;
  std::string history = turns.at("opening");
  const auto show = [&](size_t /*row*/, int64_t token) {
    if (std::count(ends.begin(), ends.end(), token) != 0) return false;
    const std::string piece = value_of(tokenizer.decode(token, token));
    history += piece;
    return static_cast<bool>(std::cout << piece << std::flush);
  };
  for (std::string question; std::getline(std::cin, question);) {
    history += question + turns.at("after_question").get<std::string>();
    const std::vector<uint64_t> ids = value_of(tokenizer.encode(history, 0, 0));
    options.seed = std::random_device()();
    session.generate({{ids.begin(), ids.end()}}, options, show);
    history += turns.at("after_answer");
    std::cout << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 3) throw std::runtime_error("usage: chat FOLDER [TEMPERATURE]");
  chat(argv[1], argc == 3 ? std::stod(argv[2]) : 0);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
