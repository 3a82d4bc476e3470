#include "lora/patterns.h"

#include <re2/re2.h>

#include <algorithm>
#include <cctype>

#include "core/text.h"

namespace moiety {
namespace {

// Methods that choose a LoRA rank for each module write a key for every one. If there are more keys than this, those
// that are plain paths are looked up in a map instead of being run as regular expressions.
constexpr size_t kFewPatterns = 32;
constexpr size_t kMostExpressions = 4096;

bool IsPlainPath(std::string_view key) {
  if (key.empty() || key.front() == '.' || key.back() == '.' || key.find("..") != std::string_view::npos) return false;
  return std::ranges::all_of(key, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.'; });
}

std::shared_ptr<const RE2> Compile(const std::string& expression) {
  RE2::Options options;
  options.set_log_errors(false);
  options.set_never_capture(true);
  return std::make_shared<const RE2>(expression, options);
}

bool Matches(const RE2& expression, std::string_view path) {
  return RE2::FullMatch({path.data(), path.size()}, expression);
}

}  // namespace

void SuffixList::Add(const std::string& name, int position) { positions_.try_emplace(name, position); }

std::optional<int> SuffixList::Find(std::string_view path) const {
  std::optional<int> first;
  while (!positions_.empty()) {
    if (const auto found = positions_.find(path); found != positions_.end()) {
      first = std::min(first.value_or(found->second), found->second);
    }
    const size_t dot = path.find('.');
    if (dot == std::string_view::npos) break;
    path.remove_prefix(dot + 1);
  }
  return first;
}

StatusOr<PatternMap> PatternMap::Make(const Entries& entries) {
  PatternMap map;
  for (const auto& [key, value] : entries) {
    const auto position = static_cast<int>(map.values_.size());
    map.values_.push_back(value);
    if (entries.size() > kFewPatterns && IsPlainPath(key)) {
      map.plain_.Add(key, position);
      continue;
    }
    if (map.expressions_.size() == kMostExpressions) {
      return Invalid("has more than ", kMostExpressions, " regular expressions; write plain module paths instead");
    }
    std::shared_ptr<const RE2> compiled = Compile(absl::StrCat(R"((.*\.)?()", key, ")"));
    if (!compiled->ok()) {
      return Invalid("has the key ", Quoted(key),
                     ", which is not a regular expression, or uses a look-around or a back-reference; write the "
                     "module paths instead");
    }
    map.expressions_.push_back({position, std::move(compiled)});
  }
  return map;
}

std::optional<double> PatternMap::Find(std::string_view path) const {
  const std::optional<int> plain = plain_.Find(path);
  for (const Expression& expression : expressions_) {
    if (plain && *plain < expression.position) break;
    if (Matches(*expression.compiled, path)) return values_[expression.position];
  }
  return plain ? std::optional(values_[*plain]) : std::nullopt;
}

PathSet::PathSet(std::vector<std::string> names) : names_(std::move(names)) {
  for (int i = 0; i < std::ssize(names_); ++i) list_.Add(names_[i], i);
}

PathSet PathSet::Expression(const std::string& expression) {
  PathSet set;
  set.names_ = {expression};
  set.expression_ = Compile(expression);
  return set;
}

bool PathSet::readable() const { return expression_ == nullptr || expression_->ok(); }

bool PathSet::Contains(std::string_view path) const {
  return expression_ == nullptr ? list_.Find(path).has_value() : expression_->ok() && Matches(*expression_, path);
}

}  // namespace moiety
