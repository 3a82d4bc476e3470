#include "core/json.h"

#include <algorithm>
#include <set>
#include <vector>

#include "core/files.h"
#include "core/text.h"
#include "core/utf8.h"

namespace moiety {
namespace {

constexpr size_t kDeepestNesting = 64;
constexpr size_t kLongestReason = 300;

// A first pass that builds nothing, so a hostile document is refused before it takes memory or stack.
class Checker final : public nlohmann::json_sax<Json> {
 public:
  const Status& status() const { return status_; }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(size_t) override { return Enter(); }
  bool end_object() override { return Leave(); }
  bool start_array(size_t) override { return Enter(); }
  bool end_array() override { return Leave(); }
  bool key(string_t& name) override {
    return keys_.back().insert(name).second || Fail(Invalid("the key ", Quoted(name), " appears twice"));
  }
  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    std::string message = error.what();  // "[json.exception...] reason; last read: 'raw input'"
    message = message.substr(message.find("] ") + 2);
    return Fail(Invalid("not valid JSON: ", message.substr(0, std::min(message.find("; last read"), kLongestReason))));
  }

 private:
  bool Enter() {
    keys_.emplace_back();
    return keys_.size() <= kDeepestNesting || Fail(Invalid("JSON nested deeper than ", kDeepestNesting, " levels"));
  }
  bool Leave() {
    keys_.pop_back();
    return true;
  }
  bool Fail(Status status) {
    status_ = std::move(status);
    return false;
  }

  std::vector<std::set<std::string>> keys_;
  Status status_;
};

}  // namespace

StatusOr<Json> ParseJson(std::string_view text) {
  Checker checker;
  // The parser takes a NUL byte for the end of the input, and would silently drop what follows.
  if (text.find('\0') == std::string_view::npos && Json::sax_parse(text, &checker)) return Json::parse(text);
  // A wrong encoding, which includes a NUL byte, explains the failure better than the parser's syntax error.
  RETURN_IF_ERROR(WithContext(Utf8Text(text).status(), "not valid JSON"));
  return checker.status();
}

StatusOr<Json> ReadJsonFile(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  StatusOr<Json> json = ParseJson(text);
  if (!json.ok()) return WithContext(json.status(), path);
  return json;
}

}  // namespace moiety
