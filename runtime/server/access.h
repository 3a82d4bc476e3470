// Who may call what. The listener asks `Admit` about the headers of every call, before gRPC reads its message, so
// services check no keys themselves. A method is for admins only unless access.cc lists it.
#pragma once

#include <grpcpp/support/status.h>
#include <grpcpp/support/string_ref.h>

#include <map>
#include <string>

#include "core/status.h"
#include "runtime/server/server_options.h"

struct grpc_auth_context;

namespace grpc {
class ServerContextBase;
}  // namespace grpc

namespace moiety {

enum class Right {
  kGenerate,  // Generating, and reading the engine's state.
  kAdmin,     // Whatever changes weights or affects other clients.
};

// The user at the other end of a connection. Only that of a loopback connection can be known.
enum class PeerUser { kEngineOwner, kAnother, kUnknown };

grpc::Status ToGrpc(const Status& status);

class Access {
 public:
  using Headers = std::multimap<grpc::string_ref, grpc::string_ref>;

  // Reads the key files, and refuses an address beyond loopback that they would leave open.
  static StatusOr<Access> Load(const ServerOptions& options, std::string instance_id);

  // Whether a call with these headers may go on to its handler. Notes `user` in `connection`, for RequireAdmin.
  grpc::Status Admit(const Headers& headers, PeerUser user, grpc_auth_context* connection) const;

  // For a method that the API key opens, but some of whose requests are for admins only.
  grpc::Status RequireAdmin(const grpc::ServerContextBase& context) const;

  // Refuses a call that names another engine instance in its metadata. Every handler begins with this or with Serve:
  // Admit cannot do it, because the refusal carries trailing metadata, which gRPC lets only a handler send.
  grpc::Status CheckInstance(grpc::ServerContextBase& context) const;
  // CheckInstance, and then the status that `work` returns.
  template <typename Work>
  grpc::Status Serve(grpc::ServerContextBase& context, const Work& work) const {
    const grpc::Status instance = CheckInstance(context);
    return instance.ok() ? ToGrpc(work()) : instance;
  }

  // Whether a key, which may be empty, gives Right::kGenerate.
  bool MayGenerate(const std::string& key) const;

  const std::string& instance_id() const { return instance_id_; }

 private:
  grpc::Status CheckRight(const Headers& headers, PeerUser user, Right right) const;
  grpc::Status CompareInstance(const Headers& headers) const;

  std::string api_key_;
  std::string admin_key_;
  bool loopback_ = true;
  std::string instance_id_;
};

}  // namespace moiety
