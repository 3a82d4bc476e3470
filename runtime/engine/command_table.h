// One rank's handlers for the rank commands of command.h.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/status.h"
#include "core/wire.h"
#include "runtime/engine/command.h"

namespace moiety {

// One rank's answer to a command, as it travels to rank 0.
struct EncodedReply {
  absl::StatusCode code = absl::StatusCode::kOk;
  std::string bytes;  // The encoded reply, or the message of the error.

  bool operator==(const EncodedReply&) const = default;
};

// The bytes of every rank's reply, or the first error. The error names its rank unless all ranks gave the same one.
StatusOr<std::vector<std::string>> CombineReplies(std::vector<EncodedReply> replies);

// All handlers are added before the rank starts to lead or follow. After that, any thread may call Run.
class CommandTable {
 public:
  // `handler` takes a Request and returns StatusOr<Reply>, or Status if the command has no reply.
  template <template <typename, typename> class Command, typename Request, typename Reply, typename Handler>
  void Add(Command<Request, Reply> command, Handler handler) {
    AddEncoded(command.name, [handler = std::move(handler)](const std::string& request) -> StatusOr<std::string> {
      if constexpr (std::is_void_v<Reply>) {
        RETURN_IF_ERROR(handler(wire::Decode<Request>(request)));
        return std::string();
      } else {
        const StatusOr<Reply> reply = handler(wire::Decode<Request>(request));
        if (!reply.ok()) return reply.status();
        return wire::Encode(*reply);
      }
    });
  }

  EncodedReply Run(const std::string& name, const std::string& request) const;

 private:
  using EncodedHandler = std::function<StatusOr<std::string>(const std::string& request)>;

  void AddEncoded(const std::string& name, EncodedHandler handler);

  std::map<std::string, EncodedHandler> handlers_;
};

}  // namespace moiety
