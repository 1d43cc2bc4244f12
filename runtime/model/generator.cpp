#include "runtime/model/generator.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

constexpr size_t kMaxBatch = 65535;
constexpr auto kSample = "_sample";
constexpr auto kDraw = "_exponential_noise";
constexpr auto kNextStep = "_next_step";
constexpr auto kTokenBytes = int64_t{sizeof(int64_t)};
/// Of the block that is uploaded for a prompt, the position comes first and the ids start here.
constexpr int64_t kFirstId = kStorageAlignment / kTokenBytes;
/// The first steps compile, tune and capture, which no token should wait for.
constexpr int64_t kFirstEarlyStep = 2;

using Ids = std::vector<int64_t>;

void check_settings(const wf_generate_options& options) {
  const auto check = [](bool holds, const char* rule) {
    if (!holds) fail(WF_ERROR_ARGUMENT, "{}", rule);
  };
  check(options.prompts != nullptr && options.count >= 1 && options.count <= kMaxBatch,
        "there must be from 1 to 65535 prompts");
  check(options.on_token != nullptr, "'on_token' is NULL");
  check(options.max_new_tokens >= 1, "'max_new_tokens' must be at least 1");
  check(options.temperature >= 0 && std::isfinite(options.temperature),
        "'temperature' cannot be negative");
  check(options.top_k >= 0, "'top_k' cannot be negative");
  check(options.top_p >= 0 && options.top_p <= 1, "'top_p' must lie from 0 to 1");
  check(options.min_p >= 0 && options.min_p <= 1, "'min_p' must lie from 0 to 1");
  check(options.repetition_penalty >= 0 && std::isfinite(options.repetition_penalty),
        "'repetition_penalty' cannot be negative");
  check(options.end_tokens != nullptr || options.end_token_count == 0, "'end_tokens' is NULL");
}

/// Rows are padded on the left with their first token, which a repetition penalty counts only once.
std::vector<Ids> padded(std::span<const wf_prompt> prompts, const Decoder& decoder,
                        int64_t new_tokens) {
  const size_t longest = std::ranges::max(prompts, {}, &wf_prompt::count).count;
  if (std::cmp_greater(longest, decoder.generation.max_tokens -
                                    std::min(new_tokens, decoder.generation.max_tokens))) {
    fail(WF_ERROR_ARGUMENT, "a prompt of {} tokens and {} new ones pass the model's limit of {}",
         longest, new_tokens, decoder.generation.max_tokens);
  }
  std::vector<Ids> rows;
  for (const auto& [tokens, count] : prompts) {
    if (tokens == nullptr || count == 0) fail(WF_ERROR_ARGUMENT, "prompt {} is empty", rows.size());
    const auto [least, most] = std::ranges::minmax(std::span(tokens, count));
    if (least < 0 || most >= decoder.vocabulary) {
      fail(WF_ERROR_ARGUMENT, "prompt {} has the token {}, but the vocabulary has {}", rows.size(),
           least < 0 ? least : most, decoder.vocabulary);
    }
    Ids& row = rows.emplace_back(longest - count, tokens[0]);
    row.insert(row.end(), tokens, tokens + count);
  }
  return rows;
}

wf_arg real(double value, double otherwise) {
  return {WF_ARG_FLOAT, 0, {.real = value != 0 ? value : otherwise}};
}
wf_arg whole(int64_t value) { return {WF_ARG_INT, 0, {.integer = value}}; }

/// A tensor of one or two axes, as a template's argument. With no strides it is dense.
class Matrix {
 public:
  Matrix(std::byte* data, wf_device device, Dtype dtype, std::initializer_list<int64_t> shape,
         std::initializer_list<int64_t> strides = {})
      : shape_(shape),
        strides_(strides),
        tensor_{data,
                device,
                static_cast<int32_t>(shape.size()),
                to_abi(dtype),
                shape_.data(),
                strides_.empty() ? nullptr : strides_.data(),
                0} {}
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;

  [[nodiscard]] wf_arg arg() const { return {WF_ARG_TENSOR, 0, {.tensor = &tensor_}}; }

 private:
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
  wf_tensor tensor_;
};

}  // namespace

/// One call of generate().
class Generator::Run {
 public:
  Run(Generator& owner, const wf_generate_options& options)
      : owner_(owner),
        decoder_(owner.decoder_),
        model_(owner.session_.model()),
        options_(options),
        rows_(padded({options.prompts, options.count}, decoder_, options.max_new_tokens)),
        batch_(std::ssize(rows_)),
        total_(length() + options.max_new_tokens),
        lengths_(scope_for(model_.backend().target())),
        addresses_(model_.addresses()),
        is_live_(rows_.size(), true) {
    lengths_[decoder_.batch] = batch_;
    lengths_[decoder_.capacity] = (total_ + kCapacityStep - 1) / kCapacityStep * kCapacityStep;
    lay_out();
    Ids starts;
    for (const wf_prompt& prompt : std::span(options.prompts, options.count))
      starts.push_back(length() - static_cast<int64_t>(prompt.count));
    is_padded_ = std::ranges::max(starts) > 0;
    upload(addresses_[decoder_.starts], starts);
    // The last says that every row had a distribution.
    upload(chosen_, Ids(batch_ + 1, 1));
    if (is_penalised()) upload_history();
  }

  void run() && {
    Download& download = owner_.download_for(batch_ + 1);
    for (int64_t step = 0; step < options_.max_new_tokens; ++step) {
      if (!catch_up()) return;
      choose(step);
      download.start(chosen_, stream());
      prepare_step();
      // A GPU then works while the host waits for the tokens and hands them over.
      if (starts_early(step)) take_step(1);
      if (!hand_over(static_cast<const int64_t*>(download.wait()))) return;
    }
  }

 private:
  [[nodiscard]] int64_t length() const { return std::ssize(rows_.front()); }
  [[nodiscard]] Stream stream() const { return owner_.session_.options().stream; }
  [[nodiscard]] bool is_penalised() const {
    return options_.repetition_penalty != 0 && options_.repetition_penalty != 1;
  }
  [[nodiscard]] bool is_cancelled() const {
    return options_.is_cancelled != nullptr && options_.is_cancelled(options_.context) != 0;
  }
  [[nodiscard]] bool starts_early(int64_t step) const {
    return model_.backend().target().sm > 0 && !decoder_.caches.empty() &&
           step >= kFirstEarlyStep && step + 1 < options_.max_new_tokens;
  }

  void lay_out() {
    const std::vector<Storage>& storages = model_.program().storages;
    const int64_t logits = bytes_of(storages[decoder_.logits], lengths_);
    std::vector<std::pair<std::byte**, int64_t>> parts{
        {&addresses_[decoder_.starts], batch_ * kTokenBytes},
        {&addresses_[decoder_.logits], logits},
        {&noise_, logits},
        {&chosen_, (batch_ + 1) * kTokenBytes}};
    for (const size_t cache : decoder_.caches)
      parts.emplace_back(&addresses_[cache], bytes_of(storages[cache], lengths_));
    // These come last, so that a graph's other addresses stay for another prompt's length.
    parts.emplace_back(&addresses_[decoder_.position], (kFirstId + batch_ * total_) * kTokenBytes);
    parts.emplace_back(&history_, batch_ * total_ * kTokenBytes);
    int64_t bytes = 0;
    for (const auto& [address, size] : parts) {
      if (__builtin_add_overflow(bytes, aligned_bytes(size), &bytes))
        fail(WF_ERROR_OUT_OF_MEMORY, "no memory could hold the KV cache");
    }
    std::byte* next = owner_.room_.at_least(bytes);
    for (const auto& [address, size] : parts)
      *address = std::exchange(next, next + aligned_bytes(size));
    addresses_[decoder_.ids] = addresses_[decoder_.position] + kFirstId * kTokenBytes;
  }

  void upload(std::byte* to, const Ids& values) const {
    model_.backend().copy(to, values.data(), values.size() * sizeof(int64_t), stream());
  }

  void upload_history() const {
    Ids history;
    for (const Ids& row : rows_) {
      history.insert(history.end(), row.begin(), row.end());
      history.resize(history.size() + options_.max_new_tokens);
    }
    upload(history_, history);
  }

  /// Runs the model on the tokens that it has not had, unless the call is cancelled.
  bool catch_up() {
    const bool has_cache = !decoder_.caches.empty();
    if (!has_cache) cached_ = 0;
    const int64_t most = std::clamp(kMaxPrefillBatchTokens / batch_, int64_t{1}, kMaxPrefillTokens);
    do {
      if (is_cancelled()) return false;
      if (cached_ == length()) break;
      const int64_t count = has_cache ? std::min(length() - cached_, most) : length();
      if (!has_cache || !is_prepared_) upload_tokens(count);
      take_step(count);
    } while (cached_ < length());
    return true;
  }

  void upload_tokens(int64_t count) {
    Ids block(kFirstId, cached_);
    for (const Ids& row : rows_)
      block.insert(block.end(), row.begin() + cached_, row.begin() + cached_ + count);
    upload(addresses_[decoder_.position], block);
  }

  /// Runs the model on the `count` tokens of each row that its inputs hold.
  void take_step(int64_t count) {
    lengths_[decoder_.tokens] = count;
    lengths_[decoder_.fresh] = cached_ == 0 && !is_padded_ ? 1 : 0;
    const bool repeats = cached_ > 0 && count == 1;
    owner_.session_.run(lengths_, addresses_,
                        repeats ? Session::Use::kRepeated : Session::Use::kOnce);
    cached_ += count;
  }

  void choose(int64_t step) {
    const bool is_sampled = options_.temperature > 0;
    const wf_device device = model_.device();
    const Matrix logits(addresses_[decoder_.logits], device, Dtype::kF32,
                        {batch_, decoder_.vocabulary});
    const Matrix noise(noise_, device, Dtype::kF32, {batch_, decoder_.vocabulary});
    const Matrix tokens(chosen_, device, Dtype::kI64, {batch_});
    const Matrix is_sound(chosen_ + batch_ * kTokenBytes, device, Dtype::kBool, {1});
    const Matrix seen(history_, device, Dtype::kI64, {batch_, is_penalised() ? length() : 0},
                      {total_, 1});
    const Matrix banned(history_, device, Dtype::kI64, {0});
    wf_call_options call{};
    call.stream = stream();
    if (is_sampled)
      owner_.draw_.call(
          std::array{noise.arg(), whole(std::bit_cast<int64_t>(options_.seed)), whole(step)}, call);
    const int64_t top_k =
        options_.top_k != 0 ? std::min<int64_t>(options_.top_k, INT32_MAX) : INT32_MAX;
    owner_.sample_.call(
        std::array{logits.arg(), tokens.arg(), is_sampled ? noise.arg() : wf_arg{},
                   is_sampled ? is_sound.arg() : wf_arg{}, seen.arg(), banned.arg(),
                   real(options_.repetition_penalty, 1), real(options_.temperature, 1),
                   whole(top_k), real(options_.top_p, 1), real(options_.min_p, 0)},
        call);
  }

  void prepare_step() {
    const wf_device device = model_.device();
    const Matrix chosen(chosen_, device, Dtype::kI64, {batch_});
    const Matrix ids(addresses_[decoder_.ids], device, Dtype::kI64, {batch_});
    const Matrix position(addresses_[decoder_.position], device, Dtype::kI64, {1});
    const Matrix newest(history_ + length() * kTokenBytes, device, Dtype::kI64, {batch_, 1},
                        {total_, 1});
    wf_call_options call{};
    call.stream = stream();
    owner_.next_step_.call(std::array{chosen.arg(), ids.arg(), position.arg(), newest.arg(),
                                      whole(length()), whole(decoder_.vocabulary)},
                           call);
    is_prepared_ = true;
  }

  /// Returns whether any row goes on.
  bool hand_over(const int64_t* chosen) {
    const auto [least, most] = std::ranges::minmax(std::span(chosen, batch_));
    if (chosen[batch_] == 0 || least < 0 || most >= decoder_.vocabulary)
      fail(WF_ERROR_DEVICE, "the model's logits are not finite");
    const std::span ends = options_.end_tokens != nullptr
                               ? std::span(options_.end_tokens, options_.end_token_count)
                               : std::span(decoder_.generation.end_tokens);
    for (size_t row = 0; row < rows_.size(); ++row) {
      rows_[row].push_back(chosen[row]);
      if (!is_live_[row]) continue;
      const bool is_stopped = options_.on_token(options_.context, row, chosen[row]) != 0;
      is_live_[row] = !is_stopped && std::ranges::count(ends, chosen[row]) == 0;
    }
    return std::ranges::count(is_live_, true) != 0;
  }

  Generator& owner_;
  const Decoder& decoder_;
  Model& model_;
  const wf_generate_options& options_;
  std::vector<Ids> rows_;
  const int64_t batch_;
  const int64_t total_;  ///< The most tokens that a row can come to.
  Scope lengths_;
  std::vector<std::byte*> addresses_;
  std::vector<bool> is_live_;
  bool is_padded_ = false;
  bool is_prepared_ = false;  ///< The device has made the next step's inputs.
  int64_t cached_ = 0;
  std::byte* noise_ = nullptr;
  std::byte* chosen_ = nullptr;
  std::byte* history_ = nullptr;  ///< [batch, total], for the repetition penalty.
};

Generator::Generator(Session& session)
    : session_(session),
      decoder_(session.model().program()),
      sample_(session.model().runtime(), Blueprint::builtin(kSample)),
      draw_(session.model().runtime(), Blueprint::builtin(kDraw)),
      next_step_(session.model().runtime(), Blueprint::builtin(kNextStep)),
      room_(session.model().backend(), session.options()) {}

void Generator::generate(const wf_generate_options& options) {
  check_settings(options);
  Run(*this, options).run();
}

Download& Generator::download_for(int64_t tokens) {
  if (tokens != downloaded_tokens_) {
    download_ = session_.model().backend().download(tokens * kTokenBytes);
    downloaded_tokens_ = tokens;
  }
  return *download_;
}

std::vector<Entry> Generator::workload(const Decoder& decoder, Range batch, int64_t most_tokens) {
  const std::pair<std::string, Entry::Value> rows{"batch", batch};
  const std::pair<std::string, Entry::Value> vocabulary{"VOCAB", decoder.vocabulary};
  std::vector<Entry> entries{{kDraw, "", {rows, vocabulary}, "generation"},
                             {kNextStep, "", {rows}, "generation"}};
  for (const int64_t is_sampled : {0, 1}) {
    entries.push_back({kSample,
                       "",
                       {rows,
                        vocabulary,
                        {"length", Range{0, most_tokens}},
                        {"bans", int64_t{0}},
                        {"HAS_NOISE", is_sampled},
                        {"HAS_IS_SOUND", is_sampled}},
                       "generation"});
  }
  return entries;
}

}  // namespace warpfit::core
