#include "runtime/batch/request_id.h"

#include <xxhash.h>

#include "runtime/engine/request.h"

namespace moiety {
namespace {

// The parser rounds to a double any number that is no 64-bit integer, but shows its digits to a SAX listener. This one
// takes those of the top-level "id".
class IdDigits final : public nlohmann::json_sax<Json> {
 public:
  const std::string& digits() const { return digits_; }

  bool key(string_t& name) override {
    at_id_ = depth_ == 1 && name == "id";
    return true;
  }
  bool number_float(number_float_t, const string_t& digits) override {
    if (at_id_) digits_ = digits;
    return !at_id_;
  }
  bool start_object(size_t) override {
    ++depth_;
    return true;
  }
  bool end_object() override {
    --depth_;
    return true;
  }
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_array(size_t) override { return true; }
  bool end_array() override { return true; }
  bool parse_error(size_t, const std::string&, const Json::exception&) override { return false; }

 private:
  int depth_ = 0;
  bool at_id_ = false;
  std::string digits_;
};

}  // namespace

StatusOr<std::string> IdText(const Json& id, std::string_view line) {
  if (!id.is_string() && !id.is_number())
    return Invalid("id must be a string or a number, not a JSON ", id.type_name());
  std::string text = id.dump();
  if (id.is_number_float()) {
    IdDigits listener;
    Json::sax_parse(line, &listener);
    text = listener.digits();
  }
  if (text.size() > kMaxIdBytes) return Invalid("id is longer than ", kMaxIdBytes, " bytes");
  return text;
}

std::string IdKey(const std::string& id) {
  const bool fraction = !id.starts_with('"') && id.find_first_of(".eE") != std::string::npos;
  return fraction ? Json::parse(id).dump() : id;
}

Status UniqueIds::Add(const std::string& id, int64_t line) {
  const std::string key = IdKey(id);
  const XXH128_hash_t hash = XXH3_128bits(key.data(), key.size());
  const auto [first, added] = lines_.emplace(std::pair(hash.low64, hash.high64), line);
  if (added) return OkStatus();
  const bool line_number = id == absl::StrCat(line) || id == absl::StrCat(first->second);
  return Invalid("line ", line, " repeats the id ", id, " of line ", first->second,
                 ", so their results could not be told apart; give each request its own id",
                 line_number ? " (a line that has none, or is not valid JSON, goes by its line number)" : "");
}

}  // namespace moiety
