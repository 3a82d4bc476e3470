#include "runtime/server/access.h"

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>
#include <grpc/grpc_security.h>
#include <grpcpp/security/auth_context.h>
#include <grpcpp/server_context.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <string_view>

#include "core/files.h"
#include "core/log.h"
#include "core/text.h"
#include "runtime/server/addresses.h"

namespace moiety {
namespace {

// The methods that need only Right::kGenerate. Every other method of ours needs Right::kAdmin.
constexpr std::string_view kGenerateMethods[] = {
    "/moiety.v1.Engine/Generate",       //
    "/moiety.v1.Engine/Abort",          // Its handler requires an admin for aborting all requests.
    "/moiety.v1.Engine/Status",         //
    "/moiety.v1.Weights/ListAdapters",  //
    "/moiety.v1.Balance/ExpertLoads",   //
    "/moiety.v1.Balance/ExpertMap",     //
};

constexpr const char* kInstanceEntry = "moiety-instance";
// A proxy, such as the gateway, sends this entry so that its callers do not get the rights of the user who runs it.
constexpr const char* kForwardedEntry = "moiety-forwarded";
// A property in gRPC's record of a connection, present if the peer is PeerUser::kEngineOwner.
constexpr const char* kOwnerProperty = "moiety-owner";
constexpr size_t kLongestKey = 1024;
// gRPC drops a status whose metadata passes 8 KiB, and escaping may triple a message.
constexpr size_t kLongestMessage = 2400;

StatusOr<std::string> ReadKey(const char* flag, const std::string& path) {
  if (path.empty()) return "";
  const StatusOr<std::string> text = ReadFile(path);
  if (!text.ok()) return WithContext(text.status(), flag);
  const std::string key(absl::StripAsciiWhitespace(absl::StripPrefix(*text, "\xef\xbb\xbf")));
  if (key.empty() || key.size() > kLongestKey || !std::ranges::all_of(key, absl::ascii_isgraph)) {
    return Invalid(flag, ": ", path, " must hold one key of 1 to ", kLongestKey,
                   " ASCII characters without spaces, such as the output of `openssl rand -hex 32`");
  }
  return key;
}

// Takes a time that depends on neither the key's characters nor how many of them match. An empty key matches nothing.
bool Matches(const std::string& offered, const std::string& key) {
  if (key.empty()) return false;
  size_t difference = offered.size() ^ key.size();
  for (size_t i = 0; i < offered.size(); ++i)
    difference |= static_cast<unsigned char>(offered[i] ^ key[i % key.size()]);
  return difference == 0;
}

std::optional<std::string> Header(const Access::Headers& headers, const char* name) {
  const auto found = headers.find(name);
  if (found == headers.end()) return std::nullopt;
  return std::string(found->second.data(), found->second.size());
}

// The calls of one connection share its AuthContext. The first of them adds the property, before any handler can read
// it.
void MarkAsOwners(grpc_auth_context* connection) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  grpc_auth_property_iterator found = grpc_auth_context_find_properties_by_name(connection, kOwnerProperty);
  if (grpc_auth_property_iterator_next(&found) != nullptr) return;
  grpc_auth_context_add_cstring_property(connection, kOwnerProperty, "yes");
}

grpc::Status RequireOwner(const Access::Headers& headers, PeerUser user) {
  const bool forwarded = Header(headers, kForwardedEntry).has_value();
  if (user == PeerUser::kEngineOwner && !forwarded) return grpc::Status::OK;
  const char* cause = user == PeerUser::kUnknown ? "the engine cannot find this connection's user in /proc/net/tcp"
                                                 : "this connection is another user's";
  return {grpc::PERMISSION_DENIED,
          absl::StrCat("an engine without keys takes this call only from the user who started it (uid ", geteuid(),
                       "), and ", forwarded ? "it was forwarded for someone else" : cause,
                       "; start the engine with --admin-key-file, and give the client that key")};
}

}  // namespace

StatusOr<Access> Access::Load(const ServerOptions& options, std::string instance_id) {
  Access access;
  access.instance_id_ = std::move(instance_id);
  ASSIGN_OR_RETURN(access.api_key_, ReadKey("--api-key-file", options.api_key_file));
  ASSIGN_OR_RETURN(access.admin_key_, ReadKey("--admin-key-file", options.admin_key_file));
  if (Matches(access.api_key_, access.admin_key_)) {
    LogWarning("the API key is also the admin key, so whoever can generate can change the weights");
  }
  ASSIGN_OR_RETURN(access.loopback_, IsLoopback(options.host));
  if (access.loopback_ || (!access.api_key_.empty() && !access.admin_key_.empty())) return access;
  if (!options.insecure) {
    return Invalid("other machines can reach --host ", options.host,
                   ", and whoever can push owns the model; pass --api-key-file and --admin-key-file, or --insecure");
  }
  LogWarning("--insecure: other machines can reach this engine, and it lacks a key");
  return access;
}

grpc::Status Access::Admit(const Headers& headers, PeerUser user, grpc_auth_context* connection) const {
  if (user == PeerUser::kEngineOwner) MarkAsOwners(connection);
  const std::string method = Header(headers, ":path").value_or("");
  const bool health = method.starts_with("/grpc.health.");
  const bool reflection = method.starts_with("/grpc.reflection.");
  // Health probes can carry no key. A compressed one needs a key all the same, as it could expand a thousandfold.
  if (health && Header(headers, "grpc-encoding").value_or("identity") == "identity") return grpc::Status::OK;
  // Decoding a reflection request can take many times its size, so only the engine's own user needs no key for it.
  if (reflection && RequireOwner(headers, user).ok()) return grpc::Status::OK;

  const bool listed = health || reflection || std::ranges::count(kGenerateMethods, method) > 0;
  const grpc::Status allowed = CheckRight(headers, user, listed ? Right::kGenerate : Right::kAdmin);
  if (allowed.ok()) return grpc::Status::OK;
  // A caller that meant another engine is told so, rather than that its key is wrong.
  const grpc::Status instance = CompareInstance(headers);
  return instance.ok() ? allowed : instance;
}

grpc::Status Access::RequireAdmin(const grpc::ServerContextBase& context) const {
  const std::shared_ptr<const grpc::AuthContext> connection = context.auth_context();
  const bool owner = connection != nullptr && !connection->FindPropertyValues(kOwnerProperty).empty();
  return CheckRight(context.client_metadata(), owner ? PeerUser::kEngineOwner : PeerUser::kAnother, Right::kAdmin);
}

grpc::Status Access::CheckInstance(grpc::ServerContextBase& context) const {
  grpc::Status instance = CompareInstance(context.client_metadata());
  if (!instance.ok()) context.AddTrailingMetadata(kInstanceEntry, instance_id_);
  return instance;
}

grpc::Status Access::CheckRight(const Headers& headers, PeerUser user, Right right) const {
  if (right == Right::kGenerate && api_key_.empty()) return grpc::Status::OK;
  // Beyond loopback, Load has allowed an engine without keys only under --insecure.
  if (api_key_.empty() && admin_key_.empty()) return loopback_ ? RequireOwner(headers, user) : grpc::Status::OK;

  const std::optional<std::string> header = Header(headers, "authorization");
  const std::string offered(absl::StripPrefix(header ? *header : absl::string_view(), "Bearer "));
  if (Matches(offered, admin_key_)) return grpc::Status::OK;
  if (!Matches(offered, api_key_)) {
    return {grpc::UNAUTHENTICATED, absl::StrCat(header ? "wrong key" : "no key", ": this call needs the engine's ",
                                                right == Right::kAdmin ? "admin" : "API", " key")};
  }
  if (right == Right::kGenerate) return grpc::Status::OK;
  return {grpc::PERMISSION_DENIED, absl::StrCat("this call needs the admin key, not the API key",
                                                admin_key_.empty() ? "; start the engine with --admin-key-file" : "")};
}

grpc::Status Access::CompareInstance(const Headers& headers) const {
  const std::optional<std::string> expected = Header(headers, kInstanceEntry);
  if (!expected || *expected == instance_id_) return grpc::Status::OK;
  return {grpc::FAILED_PRECONDITION,
          absl::StrCat("the engine has restarted, and lost what was pushed: this is instance ", instance_id_, ", not ",
                       Quoted(*expected))};
}

bool Access::MayGenerate(const std::string& key) const {
  return api_key_.empty() || Matches(key, api_key_) || Matches(key, admin_key_);
}

grpc::Status ToGrpc(const Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message().substr(0, kLongestMessage))};
}

}  // namespace moiety
