// Who may call what. Every RPC of every service begins with Authorize.
#pragma once

#include <grpcpp/support/status.h>

#include <string>

#include "core/status.h"
#include "runtime/server/server_options.h"

namespace grpc {
class ServerContextBase;
}  // namespace grpc

namespace moiety {

enum class Right {
  kGenerate,  // Either key.
  kAdmin,     // Whatever changes weights or affects other clients.
};

grpc::Status ToGrpc(const Status& status);

class Access {
 public:
  // Reads the key files, and refuses an address beyond loopback that they would leave open.
  static StatusOr<Access> Load(const ServerOptions& options, std::string instance_id);

  // Checks the caller's key, then the instance that it expects.
  grpc::Status Authorize(grpc::ServerContextBase& context, Right right) const;
  // What `work` returns, if the caller is authorised.
  template <typename Work>
  grpc::Status Serve(grpc::ServerContextBase& context, Right right, const Work& work) const {
    const grpc::Status authorized = Authorize(context, right);
    return authorized.ok() ? ToGrpc(work()) : authorized;
  }

  // Whether a key, which may be empty, has Right::kGenerate.
  bool MayGenerate(const std::string& key) const;

  const std::string& instance_id() const { return instance_id_; }

 private:
  std::string api_key_;
  std::string admin_key_;
  std::string instance_id_;
};

}  // namespace moiety
