// This uses gRPC's C interface, because its C++ one checks headers only under TLS.
#include "runtime/server/credentials.h"

#include <grpc/grpc_security.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#include <string>
#include <type_traits>
#include <utility>

#include "core/files.h"

namespace moiety {
namespace {

// Owns credentials of the C interface. `Base` is grpc::ServerCredentials, which is abstract in older releases of gRPC
// and has a constructor with an argument in newer ones.
template <typename Base>
class WrappedCredentials final : public Base {
 public:
  explicit WrappedCredentials(grpc_server_credentials* owned) requires std::is_abstract_v<Base> : owned_(owned) {}
  explicit WrappedCredentials(grpc_server_credentials* owned) : Base(nullptr), owned_(owned) {}
  ~WrappedCredentials() override { grpc_server_credentials_release(owned_); }

 private:
  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {
    MOIETY_CHECK(false, "the credentials have a gate already");
  }
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    return grpc_server_add_http2_port(server, address.c_str(), owned_);
  }

  grpc_server_credentials* const owned_;
};

StatusOr<std::string> ReadPem(const char* flag, const std::string& path, const char* kind) {
  StatusOr<std::string> text = ReadFile(path);
  if (!text.ok()) return WithContext(text.status(), flag);
  if (text->find(absl::StrCat(kind, "-----")) == std::string::npos || text->find("ENCRYPTED ") != std::string::npos) {
    return Invalid(flag, ": ", path, " holds no unencrypted PEM ", kind);
  }
  return text;
}

StatusOr<grpc_server_credentials*> PlainOrTls(const ServerOptions& options) {
  if (options.ssl_certfile.empty() && options.ssl_keyfile.empty() && options.ssl_ca_certs.empty()) {
    return grpc_insecure_server_credentials_create();
  }
  if (options.ssl_certfile.empty() || options.ssl_keyfile.empty()) {
    return Invalid("TLS needs both --ssl-certfile and --ssl-keyfile");
  }
  ASSIGN_OR_RETURN(const std::string chain, ReadPem("--ssl-certfile", options.ssl_certfile, "CERTIFICATE"));
  ASSIGN_OR_RETURN(const std::string key, ReadPem("--ssl-keyfile", options.ssl_keyfile, "PRIVATE KEY"));
  grpc_ssl_pem_key_cert_pair pair = {.private_key = key.c_str(), .cert_chain = chain.c_str()};
  if (options.ssl_ca_certs.empty()) {
    return grpc_ssl_server_credentials_create_ex(nullptr, &pair, 1, GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE, nullptr);
  }
  ASSIGN_OR_RETURN(const std::string roots, ReadPem("--ssl-ca-certs", options.ssl_ca_certs, "CERTIFICATE"));
  return grpc_ssl_server_credentials_create_ex(roots.c_str(), &pair, 1,
                                               GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY, nullptr);
}

grpc::string_ref TextOf(const grpc_slice& slice) {
  return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)), GRPC_SLICE_LENGTH(slice)};
}

void RunGate(void* gate, grpc_auth_context* connection, const grpc_metadata* entries, size_t count,
             grpc_process_auth_metadata_done_cb done, void* call) {
  Access::Headers headers;
  for (size_t i = 0; i < count; ++i) headers.emplace(TextOf(entries[i].key), TextOf(entries[i].value));
  const grpc::Status status = (*static_cast<CallGate*>(gate))(headers, connection);
  done(call, /*consumed_md=*/nullptr, 0, /*response_md=*/nullptr, 0, static_cast<grpc_status_code>(status.error_code()),
       status.error_message().c_str());
}

}  // namespace

StatusOr<std::shared_ptr<grpc::ServerCredentials>> GatedCredentials(const ServerOptions& options, CallGate gate) {
  ASSIGN_OR_RETURN(grpc_server_credentials* const credentials, PlainOrTls(options));
  grpc_server_credentials_set_auth_metadata_processor(
      credentials, {.process = RunGate,
                    .destroy = [](void* state) { delete static_cast<CallGate*>(state); },
                    .state = new CallGate(std::move(gate))});
  return std::make_shared<WrappedCredentials<grpc::ServerCredentials>>(credentials);
}

}  // namespace moiety
