#include "runtime/engine/command_table.h"

#include <algorithm>

namespace moiety {

StatusOr<std::vector<std::string>> CombineReplies(std::vector<EncodedReply> replies) {
  for (size_t rank = 0; rank < replies.size(); ++rank) {
    if (replies[rank].code == absl::StatusCode::kOk) continue;
    const Status error(replies[rank].code, replies[rank].bytes);
    const bool everywhere = std::ranges::count(replies, replies[rank]) == std::ssize(replies);
    return everywhere ? error : WithContext(error, absl::StrCat("rank ", rank));
  }
  std::vector<std::string> encoded;
  encoded.reserve(replies.size());
  for (EncodedReply& reply : replies) encoded.push_back(std::move(reply.bytes));
  return encoded;
}

void CommandTable::AddEncoded(const std::string& name, EncodedHandler handler) {
  const bool added = handlers_.emplace(name, std::move(handler)).second;
  MOIETY_CHECK(added, "two rank commands are called ", name);
}

EncodedReply CommandTable::Run(const std::string& name, const std::string& request) const {
  const auto handler = handlers_.find(name);
  MOIETY_CHECK(handler != handlers_.end(), "this rank has no handler for the command ", name);
  StatusOr<std::string> reply = handler->second(request);
  if (!reply.ok()) return {reply.status().code(), std::string(reply.status().message())};
  return {absl::StatusCode::kOk, *std::move(reply)};
}

}  // namespace moiety
