// The ids that tie the results of a batch job to its requests.
//
// An id is kept as JSON text. That keeps 7 and "7" apart, and returns a number digit for digit, however long it is.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "core/json.h"
#include "core/status.h"

namespace moiety {

// The JSON text of `id`, which is the value under the key "id" of the object that `line` spells.
StatusOr<std::string> IdText(const Json& id, std::string_view line);

// What ids are compared by: their text, except that all spellings of a fraction, such as 1.5 and 1.50, are one id.
std::string IdKey(const std::string& id);

// Finds repeated ids. It keeps a hash of each, so a long id takes no more memory than a short one.
class UniqueIds {
 public:
  // An error, which names both lines, if an earlier line had this id.
  Status Add(const std::string& id, int64_t line);

 private:
  absl::flat_hash_map<std::pair<uint64_t, uint64_t>, int64_t> lines_;
};

}  // namespace moiety
