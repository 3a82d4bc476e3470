// Matches module paths against the lists and regular expressions of an adapter's config, by PEFT's rules.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/status.h"

namespace re2 {
class RE2;
}  // namespace re2

namespace moiety {

struct StringHash {
  using is_transparent = void;
  size_t operator()(std::string_view text) const { return std::hash<std::string_view>()(text); }
};

// A map that can be searched with a std::string_view.
template <typename Value>
using StringMap = std::unordered_map<std::string, Value, StringHash, std::equal_to<>>;

// Names that match a whole path, or its end after a dot.
class SuffixList {
 public:
  void Add(const std::string& name, int position);
  // The lowest position of a name that matches.
  std::optional<int> Find(std::string_view path) const;
  bool empty() const { return positions_.empty(); }

 private:
  StringMap<int> positions_;
};

// rank_pattern or alpha_pattern: regular expressions for the end of a path. The first that matches wins.
class PatternMap {
 public:
  using Entries = std::vector<std::pair<std::string, double>>;

  static StatusOr<PatternMap> Make(const Entries& entries);
  std::optional<double> Find(std::string_view path) const;

 private:
  struct Expression {
    int position = 0;
    std::shared_ptr<const re2::RE2> compiled;
  };

  std::vector<double> values_;
  SuffixList plain_;
  std::vector<Expression> expressions_;
};

// target_modules, exclude_modules or target_parameters: a list of names, or one expression for the whole path.
class PathSet {
 public:
  PathSet() = default;
  explicit PathSet(std::vector<std::string> names);
  static PathSet Expression(const std::string& expression);

  bool given() const { return !names_.empty() || expression_ != nullptr; }
  // False for an expression that only Python reads, such as one with a look-ahead.
  bool readable() const;
  bool Contains(std::string_view path) const;

  const std::vector<std::string>& names() const { return names_; }
  // The index in names() of the first entry that matches.
  std::optional<int> Find(std::string_view path) const { return list_.Find(path); }

 private:
  std::vector<std::string> names_;
  SuffixList list_;
  std::shared_ptr<const re2::RE2> expression_;
};

}  // namespace moiety
