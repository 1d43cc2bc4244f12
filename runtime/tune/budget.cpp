#include "runtime/tune/budget.hpp"

#include <cmath>

namespace warpfit::core {
namespace {

constexpr double kDefaultAllowance = 3;
/// With searches of about a second, tuning then takes a fortieth of a process's time.
constexpr double kSecondsBetweenSearches = 40;

}  // namespace

Budget::Budget(std::optional<double> allowance) : allowance_(allowance) {}

bool Budget::is_unlimited() const { return allowance_ && std::isinf(*allowance_); }

bool Budget::admits(Account& account, int64_t bytes, bool is_new) {
  // What an earlier process has left untuned must not hold up every later start.
  if ((allowance_ || is_new) && spent_ < allowance_.value_or(kDefaultAllowance)) return true;

  // Races between threads can only lose a little of an estimate.
  if (const uint64_t round = round_; account.round.exchange(round) != round) account.bytes = 0;
  const int64_t total = account.bytes += bytes;
  if (total < leading_bytes_) return false;
  leading_bytes_ = total;
  return age_.seconds() > last_search_ + kSecondsBetweenSearches;
}

void Budget::spend(double seconds) {
  spent_ += seconds;
  last_search_ = age_.seconds();
  leading_bytes_ = 0;
  ++round_;
}

}  // namespace warpfit::core
