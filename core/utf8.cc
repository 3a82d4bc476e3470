#include "core/utf8.h"

#include <nlohmann/json.hpp>
#include <string>

namespace moiety {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

Status NotUtf8(const std::string& evidence) {
  return Invalid("it is not UTF-8 text (", evidence,
                 "); save it as UTF-8, or convert it with `iconv -f ENCODING -t UTF-8`");
}

}  // namespace

StatusOr<std::string_view> Utf8Text(std::string_view bytes) {
  try {
    // The JSON library validates every string that it writes.
    static_cast<void>(nlohmann::json(bytes).dump());
  } catch (const nlohmann::json::type_error& error) {
    const std::string message = error.what();  // "[json.exception.type_error.316] reason"
    return NotUtf8(message.substr(message.find("] ") + 2));
  }
  if (const size_t at = bytes.find('\0'); at != std::string_view::npos) {
    return NotUtf8(absl::StrCat("byte ", at, " is NUL"));
  }
  if (bytes.starts_with(kByteOrderMark)) bytes.remove_prefix(kByteOrderMark.size());
  return bytes;
}

}  // namespace moiety
